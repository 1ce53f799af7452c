"""Generate the argument, CLI and error sections of reference.md from the code. `make docs` runs this."""

import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import typer

from airflow_provider_lindorm_kafka.cli import app
from airflow_provider_lindorm_kafka.core import errors
from airflow_provider_lindorm_kafka.hooks import LindormHook
from airflow_provider_lindorm_kafka.operators import (
    KafkaAuditOperator,
    KafkaDatabaseSyncOperator,
    KafkaSqlOperator,
    KafkaToHiveOperator,
)
from airflow_provider_lindorm_kafka.sensors import KafkaPartitionSensor, TableWatermarkSensor

REFERENCE_PATH = Path(__file__).with_name("reference.md")
PUBLIC_CLASSES = (
    KafkaToHiveOperator,
    KafkaDatabaseSyncOperator,
    KafkaPartitionSensor,
    TableWatermarkSensor,
    KafkaSqlOperator,
    KafkaAuditOperator,
    LindormHook,
)

_GENERATED_SECTION = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_PARAMETER_DESCRIPTION = re.compile(r"^:param (\w+):(.*(?:\n +.*)*)", re.MULTILINE)

type Row = tuple[str, ...]


def render_reference(page: str) -> str:
    """Return `page` with the text between each pair of `generated` and `end` comments replaced."""
    renderers = {"arguments": render_arguments, "cli": render_commands, "errors": render_errors}
    return _GENERATED_SECTION.sub(lambda match: f"{match[1]}\n{renderers[match[2]]()}\n\n{match[3]}", page)


def render_arguments() -> str:
    sections = [(f"### {cls.__name__}", list(iterate_arguments(cls))) for cls in PUBLIC_CLASSES]
    return render_sections(("Argument", "Default", "Description"), sections)


def render_commands() -> str:
    commands = typer.main.get_command(app).commands
    sections = [
        (f"### {name}\n\n{get_summary(command.help)}", [describe_option(option) for option in command.params])
        for name, command in commands.items()
    ]
    return render_sections(("Option", "Description"), sections)


def render_errors() -> str:
    rows = [
        (
            cls.code,
            f"`{name}`" if issubclass(cls, errors.NonRetryableError) else f"`{name}`, *retried*",
            get_summary(cls.__doc__),
        )
        for name, cls in inspect.getmembers(errors, inspect.isclass)
        if issubclass(cls, errors.LoadError) and cls not in (errors.LoadError, errors.NonRetryableError)
    ]
    return render_table(("Code", "Class", "Cause and remediation"), sorted(rows))


def iterate_arguments(cls: type) -> Iterator[Row]:
    """Yield the name, default and `:param` text of each argument, including those of this package's base classes."""
    classes = [base for base in cls.__mro__ if base.__module__.startswith("airflow_provider_lindorm_kafka.")]
    descriptions: dict[str, str] = {}
    for base in reversed(classes):
        descriptions |= _PARAMETER_DESCRIPTION.findall(inspect.cleandoc(base.__doc__ or ""))
    parameters: dict[str, inspect.Parameter] = {}
    for base in classes[:1] if cls is KafkaDatabaseSyncOperator else classes:  # the others are listed above it
        for name, parameter in inspect.signature(base.__init__).parameters.items():
            if name != "self" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                parameters.setdefault(name, parameter)
    for name, parameter in parameters.items():
        if name not in descriptions:
            raise ValueError(f"The docstring of {cls.__name__} has no `:param {name}:`.")
        label = f"`{name}`†" if name in getattr(cls, "template_fields", ()) else f"`{name}`"
        description = get_summary(descriptions[name])
        yield label, format_default(parameter.default), description[0].upper() + description[1:]


def describe_option(option: Any) -> Row:
    names = "/".join([*option.opts, *option.secondary_opts])
    if not option.help:
        raise ValueError(f"The option {names} has no help text.")
    return f"`{names}`", f"{option.help} Required." if option.required else option.help


def format_default(value: object) -> str:
    if value is inspect.Parameter.empty:
        return "required"
    if value in (None, ()):
        return ""
    return f'`"{value}"`' if isinstance(value, str) else f"`{value}`"


def get_summary(docstring: str) -> str:
    """Return the first paragraph as one line."""
    return " ".join(docstring.strip().partition("\n\n")[0].split())


def render_sections(header: Row, sections: Iterable[tuple[str, Sequence[Row]]]) -> str:
    """Render a table under each heading. A row that an earlier table has is only named."""
    paragraphs: list[str] = []
    listed_rows: set[Row] = set()
    for heading, rows in sections:
        paragraphs.append(heading)
        if new_rows := [row for row in rows if row not in listed_rows]:
            paragraphs.append(render_table(header, new_rows))
        if repeated_names := [row[0] for row in rows if row in listed_rows]:
            paragraphs.append(f"As above: {', '.join(repeated_names)}.")
        listed_rows.update(rows)
    return "\n\n".join(paragraphs)


def render_table(header: Row, rows: Iterable[Row]) -> str:
    header_line, *lines = (f"| {' | '.join(cell.replace('|', r'\|') for cell in row)} |" for row in (header, *rows))
    return "\n".join([header_line, "|---" * len(header) + "|", *lines])


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(REFERENCE_PATH.read_text()))
