"""The error classes. Codes never change, and each docstring is the entry in the manual's error reference."""

import difflib
import re
from collections.abc import Iterable
from typing import ClassVar

_TABLE_NOT_FOUND = re.compile(r"not found|cannot be found|NoSuch(?:Table|Database|Namespace)", re.IGNORECASE)


class LoadError(Exception):
    """Base class of all errors. Airflow retries the task unless the error is a `NonRetryableError`.

    :param cause: what failed, with the parameters and values involved
    :param remediation: what the user can do about it
    """

    code: ClassVar[str]

    def __init_subclass__(cls, code: str | None = None) -> None:
        if code:
            cls.code = code

    def __init__(self, cause: str, remediation: str = "") -> None:
        super().__init__(cause, remediation)
        self.cause = cause
        self.remediation = remediation
        self.outcome = ""
        """Whether the table changed before the error."""

    @property
    def label(self) -> str:
        return f"{type(self).__name__} [{self.code}]"

    def __str__(self) -> str:
        lines = (f"{self.label}: {self.cause}", self.outcome, self.remediation)
        return "\n".join(filter(None, lines))


class NonRetryableError(LoadError):
    """Base class of the errors that recur until a user changes something."""


# Arguments and connections
class InvalidArgumentError(NonRetryableError, code="LK101"):
    """An argument or option has an invalid value. Correct the one that the message names."""


class ConflictingArgumentsError(NonRetryableError, code="LK102"):
    """Two arguments exclude each other, or one requires another. Remove or add the one that the message names."""


class InvalidWindowError(NonRetryableError, code="LK103"):
    """The window is missing, empty, reversed or not over. Schedule with a data interval, or pass `start` and `end`."""


class LimitExceededError(NonRetryableError, code="LK104"):
    """The load exceeds a stated limit. Divide it among tasks or windows, or partition more coarsely."""


class AmbiguousTimezoneError(NonRetryableError, code="LK105"):
    """The default time zone differs from the table's or from Spark's. Set `timezone`."""


class InvalidMappingError(NonRetryableError, code="LK106"):
    """The mapping does not match the table or the records. Correct `columns`, `required` or `format_options`."""


class InvalidSelectError(NonRetryableError, code="LK107"):
    """`select` must be one query that returns each of the table's columns once and does not read the table."""


class InvalidConnectionError(NonRetryableError, code="LK108"):
    """An Airflow connection is missing, incomplete or contradictory. Correct the field that the message names."""


class AuthenticationError(NonRetryableError, code="LK109"):
    """A server rejected the credentials, or its certificate is not trusted. Correct the connection or the ACLs."""


class InvalidExpressionError(NonRetryableError, code="LK110"):
    """`where` or a `sql` in `columns` is not one valid expression over a row. Correct what the message names."""


# Kafka
class OffsetsExpiredError(NonRetryableError, code="LK201"):
    """Kafka deleted records before they were loaded. Use the printed `accept-loss` command or `accept_deleted`."""


class SliceNotReloadableError(NonRetryableError, code="LK202"):
    """Kafka no longer has all records of a slice, so the table has the only copy. Exclude the slice from the run."""


class TopicNotFoundError(NonRetryableError, code="LK203"):
    """The topic does not exist or is not readable, or none matches. Check the name, and grant Describe and Read."""


class TopicRecreatedError(NonRetryableError, code="LK204"):
    """The topic was re-created or truncated, so the stored offsets are invalid. Run the printed `reset` command."""


class TopicChangedError(NonRetryableError, code="LK205"):
    """The task added, dropped or replaced a topic. Restore `topic`, or run the printed `cutover` command."""


class TooFewRowsError(LoadError, code="LK206"):
    """The window has too few records for `min_rows` or for schema inference. Check the producers."""


class NoRecordsError(NonRetryableError, code="LK207"):
    """A Kafka partition or the window has no record. Check the producers, or change the argument in the message."""


class OffsetOutOfRangeError(LoadError, code="LK208"):
    """Kafka deleted offsets while the worker was reading them. Retry."""


class TopicListChangedError(LoadError, code="LK209"):
    """Topics that match `topic_pattern` kept being created or deleted while the load was planned. Retry."""


# Records
class BadRecordError(NonRetryableError, code="LK301"):
    """A value cannot be stored exactly. Inspect it with `peek`, then correct the mapping or use the quarantine."""


class TooManyBadRecordsError(NonRetryableError, code="LK302"):
    """A slice exceeds `max_bad_ratio`. Correct the mapping or the producer, or raise the ratio."""


class UnexpectedRowCountError(NonRetryableError, code="LK303"):
    """`select` returned more or fewer rows than `expect_rows` allows. Check the join keys, or change `expect_rows`."""


class SchemaInferenceError(NonRetryableError, code="LK304"):
    """The columns cannot be inferred or added. Create or alter the table, and set `schema="keep"`."""


class RoutesFailedError(NonRetryableError, code="LK310"):
    """Tables of a sync or of `route_by` failed, and the others are loaded. Correct the errors that it lists."""


class RoutesIncompleteError(LoadError, code="LK311"):
    """Tables of a sync or of `route_by` failed, at least one with an error that may not recur. Retry."""


class NoSourceTableError(NonRetryableError, code="LK320"):
    """`include` has matched no message of a sync. Correct it, or set `table_may_be_idle` in `format_options`."""


class SourceNameError(NonRetryableError, code="LK321"):
    """A source table's name does not give a valid table name. Set its `table` in `tables`, or add it to `exclude`."""


class SourceCollisionError(NonRetryableError, code="LK322"):
    """Source tables that are not shards would mix in one table. Give one of them another `table` in `tables`."""


class SourceKeyError(NonRetryableError, code="LK323"):
    """A source table's primary key has changed, or its messages do not state it. Set `primary_key` in `tables`."""


# Tables
class TableNotFoundError(NonRetryableError, code="LK401"):
    """The table does not exist. Correct `table`, create it, or set `schema="create"`."""


class UnsupportedTableError(NonRetryableError, code="LK402"):
    """The table's format, properties or partitions do not allow an exactly-once load. Change what the message names."""


class UntrackedRowsError(NonRetryableError, code="LK403"):
    """A partition has rows that the ledger does not track. Use `adopt`, or set `on_existing`."""


class PartitionConflictError(NonRetryableError, code="LK404"):
    """Another slice or task overwrites the partition. Use `mode="append"` in all tasks, or separate tables."""


class ExternalRewriteError(NonRetryableError, code="LK405"):
    """An external writer changed a partition during a load. Back up its rows, empty it and run the printed command."""


class RowsMissingError(NonRetryableError, code="LK406"):
    """An external writer removed or changed loaded rows. Run the printed command, or exclude the slice from the run."""

    can_reload = False
    """Whether Kafka has a record for every row in the slice's partitions, so that a reload would lose nothing."""


class RowCountMismatchError(LoadError, code="LK407"):
    """A write did not leave the expected rows or files. Stop other writers of the partition, and retry."""


class TableConflictError(NonRetryableError, code="LK408"):
    """An unrelated table has the name of the quarantine table. Rename or drop it."""


class ColumnsChangedError(LoadError, code="LK409"):
    """The table's columns kept changing during the load. Retry."""


class ColumnRenameError(NonRetryableError, code="LK450"):
    """The source may have renamed a column, or has reused its name. Set `format_options["renamed_columns"]`."""


class ColumnTypeError(NonRetryableError, code="LK451"):
    """The source has widened a column, and the table cannot follow. Run the printed statements."""


class KeyMismatchError(NonRetryableError, code="LK420"):
    """An INSERT does not replace the table's rows by `primary_key`. Use the table's own key, or another table."""


class ValidityColumnsError(NonRetryableError, code="LK430"):
    """`mode="history"` needs `valid_from` and `valid_to` in the table, and not in the source. Add or rename them."""


class PredecessorIncompleteError(LoadError, code="LK440"):
    """A snapshot needs earlier time that is not loaded. Retry after its run, or do what the message says."""


class SnapshotNotLoadableError(NonRetryableError, code="LK441"):
    """A snapshot's predecessor is dropped or invalid, or the window is too early. Do what the message says."""


class ColumnsAddedError(NonRetryableError, code="LK470"):
    """An appended slice has values for a column that was added after it was loaded. Run the printed reload command."""


class ReplayError(NonRetryableError, code="LK471"):
    """The quarantined records cannot be replayed exactly. Do what the message says, or use `backfill --reload`."""


# The ledger
class CorruptLedgerError(NonRetryableError, code="LK501"):
    """A ledger table is unreadable or missing. Restore it from a metastore backup, or run `reset`."""


class UnsupportedLedgerFormatError(NonRetryableError, code="LK502"):
    """A later release wrote the ledger. Upgrade the provider on this worker."""


class MappingChangedError(NonRetryableError, code="LK503"):
    """The slice was loaded with another mapping or key. Restore it, or apply the new one with `backfill --reload`."""


class PartitioningChangedError(NonRetryableError, code="LK504"):
    """The slice was registered with another `partition`, `timezone` or `event_time`. Run it with the earlier values."""


class LedgerResetError(LoadError, code="LK505"):
    """`adopt` or `reset` changed the ledger during the run. Retry, and pause the DAG while those commands run."""


class ConcurrentModificationError(LoadError, code="LK506"):
    """Concurrent runs kept changing the table or its ledger. Retry with fewer concurrent loads of the table."""


class CopiedTableError(NonRetryableError, code="LK507"):
    """The table has rows and another table's ledger property. Run the printed statement for a restore or a copy."""


class LeaseExpiredError(LoadError, code="LK508"):
    """The run was paused for so long that another may have taken over its work. Run the task again."""


# Servers
class ConnectionUnavailableError(LoadError, code="LK601"):
    """Spark, a broker or the registry did not answer, or the session was cancelled. Check addresses and firewalls."""


class StatementError(LoadError, code="LK602"):
    """Spark failed a statement. The message is Spark's, and its log has the details."""

    def __init__(self, cause: str, remediation: str = "", trace: str = "") -> None:
        super().__init__(cause, remediation)
        self.trace = trace

    @property
    def is_table_not_found(self) -> bool:
        return isinstance(self, InvalidStatementError) and bool(_TABLE_NOT_FOUND.search(self.cause))


class InvalidStatementError(StatementError, NonRetryableError, code="LK603"):
    """Spark cannot parse or resolve a statement, or authenticate to Kafka for it. Correct what the message names."""


class UnsupportedServerError(NonRetryableError, code="LK604"):
    """The Thrift server shares one session, truncates results or lacks a required feature. Do what the message says."""


class ServiceUnavailableError(StatementError, code="LK605"):
    """The metastore, its database or the file system failed a request, as during a restart or a failover. Retry."""


# Maintenance commands
class TopicNotLoadedError(NonRetryableError, code="LK701"):
    """The table has no ledger, or its ledger has no slice of the topic. Check `--table`, `--topic` and the task log."""


class TopicAlreadyLoadedError(NonRetryableError, code="LK702"):
    """`adopt` was run after a load of the topic. Keep the stored offsets, or run `reset` first."""


class CutoverError(NonRetryableError, code="LK703"):
    """`cutover` cannot determine where the new topic continues. Pass `--offsets`, or do what the message says."""


class UnsafeResetError(NonRetryableError, code="LK704"):
    """`reset` could duplicate or lose rows. Finish the slice that the message names, or pass `--offsets`."""


class NotConfirmedError(NonRetryableError, code="LK705"):
    """`reset` was not confirmed. Answer its prompt at a terminal, or pass `--yes`."""


class NoExpiredOffsetsError(NonRetryableError, code="LK706"):
    """`accept-loss` found no expired, unloaded offsets in the window. Run the task or `backfill` instead."""


class CatchUpError(NonRetryableError, code="LK707"):
    """A run cannot load the intervals that a DAG with `catchup=False` skipped. Run the printed command."""


class AuditFailedError(NonRetryableError, code="LK708"):
    """`KafkaAuditOperator` found a gap or a mismatch. Apply the remediation of each finding."""


class AuditInconclusiveError(LoadError, code="LK709"):
    """`KafkaAuditOperator` found only slices that may still be loading. Retry, or raise `wait`."""


class ConsumerGroupError(NonRetryableError, code="LK710"):
    """The consumer group has members or no committed offset. Stop its consumers, or pass `--offsets`."""


# The local stack
class ResourceExistsError(NonRetryableError, code="LK801"):
    """The pytest fixture found a topic or database that the test did not create. Delete it, or use another stack."""


class DemoError(LoadError, code="LK802"):
    """A DAG run of `lindorm-kafka demo` failed, or a table differs from its source. Report it with the printed log."""


def format_suggestion(name: str, known_names: Iterable[str]) -> str:
    """Return a sentence that suggests the closest of `known_names`, or an empty string."""
    by_lower_case = {known.lower(): known for known in known_names}
    closest = difflib.get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0.7)
    return f"Did you mean {by_lower_case[closest[0]]!r}? " if closest else ""


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_list(items: Iterable[object], limit: int = 10) -> str:
    """Join the first `limit` items, so that a message stays readable when there are thousands."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:limit]) + (f" and {len(texts) - limit:,} more" if len(texts) > limit else "")
