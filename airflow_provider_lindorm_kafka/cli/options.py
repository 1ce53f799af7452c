"""The options that several commands share. They are named after the operator's arguments."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer


class MissingOptionError(typer.BadParameter):
    """An option is absent that Typer cannot require, because `--config` or another option can replace it."""

    def __init__(self, option: str, remediation: str = "Pass it on the command line or in --config.") -> None:
        super().__init__(remediation, param_hint=option)

    def format_message(self) -> str:
        return f"Missing option {self.param_hint}. {self.message}"


def define_option(usage: str, help_text: str, **settings: Any) -> Any:
    """Declare an option's names and metavar, as in "--table NAME", so that renaming a parameter cannot change them."""
    names = [token for token in usage.split() if token.startswith("-")]
    metavar = None if usage.split() == names else usage.split()[-1]
    return typer.Option(*names, metavar=metavar, help=help_text, show_default=False, **settings)


def _define_options(help_texts: Mapping[str, str]) -> dict[str, Any]:
    """Return the annotation of each option by the name of the operator's argument."""
    annotations = {}
    for usage, help_text in help_texts.items():
        name = usage.split()[0].removeprefix("--").replace("-", "_")
        value_type: Any = list[str] if name in _REPEATABLE else Path if name == "config" else str
        option = define_option(usage, help_text + " Repeatable." * (name in _REPEATABLE))
        annotations[name] = Annotated[value_type | None, option]
    return annotations


_REPEATABLE = ("columns", "required")
_PARTITION_HELP = "A partition column's strftime pattern, constant or JSON path, as in 'dt=%Y-%m-%d'. Repeatable."
_OFFSETS_HELP = "The first offset to load in each Kafka partition: 0=120,1=98, or TOPIC:0=120, or Spark's JSON."
_START_HELP = "The window's inclusive start, as in 2023-04-25T15:00 or 2023-04-25T07:00Z."

Topic = Annotated[str, define_option("--topic NAME", "The Kafka topic.")]
Topics = Annotated[list[str] | None, define_option("--topic NAME", "A Kafka topic. Repeatable.")]
TopicFilter = Annotated[list[str] | None, define_option("--topic NAME", "Only this topic. Repeatable. Default: all.")]
TopicPattern = Annotated[
    str | None, define_option("--topic-pattern REGEX", "Instead of --topic, a regular expression for whole names.")
]
Start = Annotated[str | None, define_option("--start TIME", _START_HELP)]
LoadStart = Annotated[str | None, define_option("--start TIME", f"{_START_HELP} For all that Kafka holds: earliest.")]
End = Annotated[str | None, define_option("--end TIME", "The window's exclusive end.")]
Timezone = Annotated[str, define_option("--timezone ZONE", "The zone of input and output times. Default: UTC.")]
Partition = Annotated[list[str] | None, define_option("--partition COLUMN=PATTERN", _PARTITION_HELP)]
Offsets = Annotated[list[str] | None, define_option("--offsets OFFSETS", _OFFSETS_HELP)]
KafkaConnId = Annotated[str | None, define_option("--kafka-conn-id ID", "Kafka's connection. Default: kafka_default.")]
LindormConnId = Annotated[
    str | None, define_option("--lindorm-conn-id ID", "Spark's connection. Default: lindorm_default.")
]
AsJson = Annotated[bool, define_option("--json", "Print the result as JSON.")]

TABLE_OPTIONS = _define_options(
    {
        "--table NAME": "The target table, as in ods.orders, or a task's template. Required, here or in --config.",
        "--timezone ZONE": "The zone of partitions, and of times without a UTC offset. Default: the table's, or UTC.",
        "--config FILE": "A YAML or JSON file of operator arguments. Options override it.",
    }
) | {"kafka_conn_id": KafkaConnId, "lindorm_conn_id": LindormConnId, "as_json": AsJson}
OPTIONAL_TABLE_OPTION = _define_options(
    {"--table NAME": "The target table, as in ods.orders, or a task's template. Default: all tables."}
)
_SOURCE_OPTIONS = {"topic": Topics, "topic_pattern": TopicPattern, "start": LoadStart, "end": End}
LOAD_OPTIONS = {**_SOURCE_OPTIONS, "partition": Partition} | _define_options(
    {
        "--columns --column COLUMN=PATH": "A column's JSON path or Kafka field, as in 'id=$.user.id'.",
        "--where SQL": "A predicate over the columns. Other rows are skipped.",
        "--explode PATH": "The JSON path of an array, each element of which is a row.",
        "--deduplicate-by COLUMNS": "The comma-separated columns or paths of a key whose first record is kept.",
        "--deduplicate-within DURATION": "How long after a record another with its key is a duplicate. Default: 1h.",
        "--route-by PATH": "The path, Kafka field or column whose value replaces {route} in --table.",
        "--include NAMES": "The source tables that a database sync loads, as in 'shop.*,crm.users'.",
        "--exclude NAMES": "The source tables that a database sync skips.",
        "--select SQL": "A query over kafka_tbl or kafka_rows, or the path of a .sql file.",
        "--expect-rows RULE": "The row count of --select relative to its input: at_most, same or any.",
        "--format NAME": "One of json, csv, raw, avro, protobuf, debezium-json, debezium-avro, canal-json and "
        "maxwell-json.",
        "--required COLUMN": "A column without which a record is bad.",
        "--on-bad-record POLICY": "The handling of a bad record: fail or quarantine.",
        "--max-bad-ratio RATIO": "The fraction of a slice's records that may be quarantined, as in 0.01 or 1%.",
        "--mode MODE": "The write mode: auto, overwrite, append, snapshot or history.",
        "--on-existing POLICY": "The handling of rows that the ledger does not track: fail, skip, replace or keep.",
        "--schema MODE": "Whether to keep, create or evolve the table's schema.",
        "--event-time PATH": "The JSON path, column or kafka.timestamp whose time determines a record's partition.",
        "--max-lateness DURATION": "How long before its Kafka timestamp a record's event time may be, as in 3d.",
        "--primary-key COLUMNS": "The comma-separated key columns of an upsert.",
        "--order-by COLUMNS": "The comma-separated columns or paths that determine a key's newest row.",
        "--compact BOOLEAN": "Whether to merge the small files of complete partitions: true or false.",
        "--grace DURATION": "How long after --end to wait for late records. Default: 1m.",
    }
)


def parse_pairs(option: str, pairs: Sequence[str] | None) -> dict[str, str] | None:
    """Parse the values of `--partition` or `--columns`."""
    values: dict[str, str] = {}
    for pair in pairs or ():
        column, separator, value = pair.partition("=")
        if quoted := re.fullmatch(r"`((?:[^`]|``)+)`=(.*)", pair, re.DOTALL):  # the value is then taken verbatim
            column, value = quoted[1].replace("``", "`"), quoted[2]
        elif not separator:
            example = "dt=%Y-%m-%d" if option == "--partition" else "id=$.user.id"
            raise typer.BadParameter(f"{pair!r} has no value. Write it as in {example}.", param_hint=option)
        elif re.search(r"[,/]\s*\w+=[%$]", value):
            raise typer.BadParameter(f"{pair!r} names several columns. Repeat the option for each.", param_hint=option)
        if values.setdefault(column.strip(), value) != value:
            raise typer.BadParameter(f"Column {column.strip()} has two different values.", param_hint=option)
    return values or None
