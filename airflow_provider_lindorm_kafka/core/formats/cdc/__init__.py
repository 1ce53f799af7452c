"""Change data capture formats: a message becomes any number of changes, whose rows the JSON decoder reads."""

from .change_log import CHANGES, ChangeLog, unnest_changes
from .dialects import DIALECTS, find_dialect
from .sampling import sample_change_log, sample_changes

__all__ = ["CHANGES", "DIALECTS", "ChangeLog", "find_dialect", "sample_change_log", "sample_changes", "unnest_changes"]
