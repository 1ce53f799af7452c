"""Checks the capabilities with which loads commit to a table of plain files."""

from dataclasses import replace
from functools import cached_property

from ...errors import UnsupportedServerError
from ...tables import PartitionManager
from ...tables.encoding import ENCODING_REMEDIATION, find_encoding_faults
from ...tables.files import FileMover, build_glob, has_directory, list_files
from ...write_tracker import WriteTracker
from ...writers.append.file_committer import FileCommitter
from .runner import CheckResult, CheckRunner, require_equal
from .table_checks import TableChecks

_LOAD_DATA_REMEDIATION = (
    "Allow LOAD DATA, and CREATE EXTERNAL TABLE with a location in the tables' storage. Or load into an Iceberg table."
)
_LOCATION_REMEDIATION = "Allow ALTER TABLE SET LOCATION within the tables' storage. Or load into an Iceberg table."


class FileChecks(TableChecks):
    def run_checks(self, runner: CheckRunner, created: CheckResult, ledger: CheckResult) -> None:
        referenced = self.run_properties_check(runner, created, ledger)
        written, run_check = self.run_overwrite_check(runner, created), runner.run_check
        run_check(
            "non_ascii_partitions",
            self._check_encoding,
            written,
            ledger,
            optional=True,
            remediation=f"Loads reject only the affected values and column names. {ENCODING_REMEDIATION}",
        )
        listed = run_check(
            "file_listing",
            self._check_listing,
            written,
            remediation="Allow temporary views USING binaryFile on the tables' storage. Or load into an Iceberg table.",
        )
        staged = run_check(
            "staging",
            self._check_staging,
            listed,
            ledger,
            remediation="Allow CREATE TABLE LIKE in the ledger database, and writes to its storage.",
        )
        moved = run_check("file_move", self._check_move, written, ledger, remediation=_LOAD_DATA_REMEDIATION)
        run_check("publish", self._check_publish, staged, moved, referenced, remediation=_LOAD_DATA_REMEDIATION)
        run_check("file_deletion", self._check_deletion, written, ledger, remediation=_LOAD_DATA_REMEDIATION)
        run_check(
            "directory_deletion",
            self._check_directory_deletion,
            written,
            ledger,
            remediation="Let the metastore delete directories in the tables' storage. Or load into an Iceberg table.",
        )
        run_check("partition_location", self._check_partition_location, written, remediation=_LOCATION_REMEDIATION)
        run_check("table_location", self._check_table_location, written, remediation=_LOCATION_REMEDIATION)

    @cached_property
    def _committer(self) -> FileCommitter:
        return FileCommitter(self._table.metadata, self._ledger, self._session, WriteTracker())

    @cached_property
    def _partitions(self) -> PartitionManager:
        return PartitionManager(self._session, self._table.metadata)

    @cached_property
    def _mover(self) -> FileMover:
        return FileMover(self._session, self._scratch.reserve_table(self._ledger_database, "mover"))

    def _get_directory(self, partition: str) -> str:
        return self._partitions.get_default_location((partition,))

    def _check_encoding(self) -> str:
        # First, because a metastore may be unable to drop a partition whose name it has changed.
        if faults := find_encoding_faults(self._session, self._mover.prefix):
            raise UnsupportedServerError(" ".join(faults))
        return self._check_non_ascii()

    def _check_listing(self) -> str:
        for partition, expected_count in (("kept", 1), ("absent", 0)):
            files = list_files(self._session, build_glob(self._get_directory(partition)))
            require_equal(f"The number of files in part={partition}", len(files), expected_count)
        return "Listed a partition's files, and a directory that does not exist."

    def _check_staging(self) -> str:
        self._stage_batch()
        return "Staged a row with CREATE TABLE LIKE, in a file whose name has the job id."

    def _check_move(self) -> str:
        # Two moves share a partitioned alias. The check `publish` uses the alias of a single move.
        source, intermediate, destination = map(self._get_directory, ("moved", "intermediate", "replaced"))
        self._mover.move_all({build_glob(source): intermediate, build_glob(intermediate): destination})
        require_equal("The rows of the destination", self._table.fetch_values("replaced"), ["moved", "replaced"])
        require_equal("The rows of the source", self._table.fetch_values("moved"), [])
        return "Moved a file with LOAD DATA."

    def _check_deletion(self) -> str:
        self._mover.delete_files(build_glob(self._get_directory("deleted")))
        require_equal("The rows after a deletion", self._table.fetch_values("deleted"), [])
        return "Deleted a file with LOAD DATA."

    def _check_directory_deletion(self) -> str:
        self._mover.delete_directories([directory := self._get_directory("removed")])
        if has_directory(self._session, directory):
            raise UnsupportedServerError("Dropping a managed table did not delete the directory of its partition.")
        return "Deleted a directory by dropping a managed table."

    def _check_partition_location(self) -> str:
        for partition in ("kept", "switched"):
            self._partitions.set_location(("switched",), self._get_directory(partition))
            require_equal("The rows after SET LOCATION", self._table.fetch_values("switched"), [partition])
        return "Switched a partition's location and restored it."

    def _check_table_location(self) -> str:
        session, name = self._session, self._table.name.add_suffix("_unpartitioned")
        location = self._get_directory("switched")
        session.execute(t"CREATE TABLE {name} (value STRING) {self._table.storage} LOCATION {location}")
        table = PartitionManager(session, replace(self._table.metadata, name=name))
        table.set_location((), self._get_directory("kept"))
        table.refresh_files()
        require_equal("The rows after SET LOCATION", session.execute(t"SELECT value FROM {name}"), [("kept",)])
        return "Switched a table's location."
