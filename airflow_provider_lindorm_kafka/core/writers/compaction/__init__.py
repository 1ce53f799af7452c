"""Merges the small files of appended slices."""

from .compactor import Compactor, compact_after_load, is_running_elsewhere

__all__ = ["Compactor", "compact_after_load", "is_running_elsewhere"]
