"""Triggers for deferred tasks."""

from .partition import KafkaPartitionTrigger
from .watermark import TableWatermarkTrigger

__all__ = ["KafkaPartitionTrigger", "TableWatermarkTrigger"]
