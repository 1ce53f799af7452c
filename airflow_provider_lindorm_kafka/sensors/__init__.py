"""Sensors for Kafka topics and for loaded tables."""

from .partition import KafkaPartitionSensor
from .watermark import TableWatermarkSensor

__all__ = ["KafkaPartitionSensor", "TableWatermarkSensor"]
