"""Injects faults into the load that completes a partition, and so into its compaction."""

from collections import Counter

from tests.chaos.scenario import TableScenario


class CompactionScenario(TableScenario):
    """Each hourly partition gets two appends. The first has no fault, and its rows must stay readable throughout."""

    def load_hour(self, **options):
        statement_keys = super().load_hour(**options)
        partition = t"dt = {f'2023-04-{25 + self._hour // 24}'} AND int(hr) = {self._hour % 24}"
        files = self._query_table(lambda _: t"SELECT input_file_name() FROM {self._table} WHERE {partition}")
        if len(set(files)) != 1:
            raise self._build_violation(f"a load without a fault has left the files {set(files)}")
        return statement_keys

    def _start_round(self, **options):
        super()._start_round(**options)
        self._half_hour = 0
        self._verify_table(self._run_until_success())
        self._half_hour = 0.5

    def _get_window(self, lookback_hours):
        start = self._hour + self._half_hour
        return start - lookback_hours, start + 0.5

    def _verify_interrupted_table(self):
        actual = Counter(self._fetch_rows())
        if wrong := {row: actual[row] for row in self._observed_rows if actual[row] != 1}:
            raise self._build_violation(f"an interrupted compaction shows these rows other than once: {wrong}")
