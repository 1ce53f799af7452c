"""The `compact` command."""

from ..core.errors import format_count, format_list
from ..core.window import Window
from . import options
from .invocation import Invocation, add_table_options
from .output import print_json, print_line


@add_table_options
def run_compact(invocation: Invocation, start: options.Start = None, end: options.End = None) -> None:
    """Merge the small files of appended slices into files of about 128 MB.

    It compacts each partition that the slices from --start to --end have rows in, if that at least halves its files.
    Without those options it covers all slices. A task's template as --table selects all of its tables.
    Loads may run meanwhile.
    """
    from ..core.maintenance.compaction import compact_tables

    invocation.add_options(start=start, end=end)
    if has_window := bool(invocation.arguments.get("start") or invocation.arguments.get("end")):
        invocation.require_options("start", "end")
    with invocation.open_table() as context:
        invocation.apply_table_timezone(context.ledger.read_state().state)
        reports = compact_tables(context, invocation.parse_window() if has_window else Window(0, 2**62))
    if invocation.as_json:
        print_json({"table": str(context.table.name), "ok": True, "tables": reports})
        return
    for report in reports:
        if partitions := report["partitions"]:
            files = f"{format_count(report['files_replaced'], 'file')} of {format_list(partitions)}"
            print_line(f"{report['table']}: compacted {files} into {report['files_written']:,}.")
        else:
            print_line(f"{report['table']} has no partition whose files a compaction would halve.")
