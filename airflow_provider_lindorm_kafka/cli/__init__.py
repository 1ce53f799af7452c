"""The `lindorm-kafka` command. Each subcommand defers its slow imports until it runs."""

from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand

from .compaction import run_compact
from .demo import run_demo
from .doctor import run_doctor
from .loading import run_backfill, run_plan
from .local import run_local
from .monitoring import run_audit, run_status
from .recovery import run_accept_loss, run_adopt, run_clean, run_cutover, run_reset
from .sampling import run_infer, run_peek

COMMANDS: dict[str, Callable[..., None]] = {
    "status": run_status,
    "audit": run_audit,
    "backfill": run_backfill,
    "plan": run_plan,
    "accept-loss": run_accept_loss,
    "adopt": run_adopt,
    "cutover": run_cutover,
    "reset": run_reset,
    "compact": run_compact,
    "clean": run_clean,
    "doctor": run_doctor,
    "peek": run_peek,
    "infer": run_infer,
    "demo": run_demo,
    "local": run_local,
}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Name an option without quotes in Typer's usage errors, like the commands' own errors."""
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            if error.param:
                error.param_hint = error.param.opts[0]
            raise


app = typer.Typer(
    help="Load Kafka into Hive on Lindorm or any Spark Thrift server, every record exactly once.",
    epilog="Exit codes: 0 for success, 1 for a finding or a failure, 2 for an invalid option or --config file.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # a traceback's local variables could contain a password
    rich_markup_mode=None,
)
for name, command in COMMANDS.items():
    app.command(name, cls=_Command)(command)
