"""Loads one table hour by hour, with a fault in each, and compares it with the topic after every load."""

import random
from collections import Counter

from airflow_provider_lindorm_kafka.core.sql.template import Identifier, TableName
from tests.chaos.topic import ChaosTopic
from tests.chaos.worker import TaskProcess, run_how_to, run_operator
from tests.support.harness import DAILY, HOURLY
from tests.support.topics import TopicAdmin

LOAD_ARGUMENTS = {
    "overwrite": {"partition": HOURLY},
    "append": {"partition": DAILY},
    "dynamic": {"partition": HOURLY, "event_time": "$.ts"},
    "upsert": {"primary_key": "k"},
    "compact": {"partition": HOURLY},
    "replace": {"partition": HOURLY},
    "reload": {"partition": DAILY},
    "unpartitioned": {},
}
MAX_ATTEMPTS = 6


class GuaranteeViolationError(AssertionError):
    pass


class TableScenario:
    def __init__(self, servers, load_type, seed, task=run_operator):
        self._servers, self._task, self._load_type = servers, task, load_type
        self._rng = random.Random(f"{seed} {load_type}")
        self._table = TableName((servers.create_database(), "target"))
        self._partition_columns = list(map(Identifier, LOAD_ARGUMENTS[load_type].get("partition", ())))
        columns = [t"{column} STRING" for column in self._partition_columns]
        clause = t"PARTITIONED BY ({columns})" if columns else t""
        definition = t"(k STRING, ts STRING, part INT, pos BIGINT, version INT) USING parquet {clause}"
        servers.execute_sql(t"CREATE TABLE IF NOT EXISTS {self._table} {definition}")
        with servers.restart_lock:
            self.topic = ChaosTopic(TopicAdmin(servers.stack.bootstrap_servers), self._rng)
        self._arguments = LOAD_ARGUMENTS[load_type] | {
            "topic": self.topic.name,
            "table": str(self._table),
            "columns": {"part": "kafka.partition", "pos": "kafka.offset", "version": "$.v0"},
            "on_bad_record": "quarantine",
            "max_bad_ratio": 1,
        }
        self._hour, self._loaded_offsets, self._observed_rows = -1, {}, set()
        self._engine_index, self._injected_faults = 0, []

    def load_hour(self, *, has_bad_record=False):
        """Load the next hour without a fault, and return the keys of its statements."""
        self._start_round(has_bad_record=has_bad_record)
        outcome = self._run_until_success()
        self._verify_table(outcome)
        return outcome.statement_keys

    def load_hour_with_faults(self, faults, *, has_bad_record=False, event=None):
        """Load the next hour with one of `faults` in each attempt, until one succeeds. Return those injected."""
        self._start_round(has_bad_record=has_bad_record, event=event, loaded_offsets=self._loaded_offsets)
        self._injected_faults, outcomes, frozen_runs = [], [], []
        for fault in faults:
            faulty_run, concurrent_outcome = self._run_until_fault(fault)
            outcomes += [concurrent_outcome] if concurrent_outcome else []
            if faulty_run.is_frozen:
                frozen_runs.append(faulty_run)
            else:
                outcomes.append(self._require_retryable(faulty_run.wait_for_outcome()))
                if not outcomes[-1].error:
                    break
            self._verify_interrupted_table()
        else:
            outcomes.append(self._run_until_success())
        if frozen_runs and self._is_quiescent():
            self._verify_table(*outcomes)
        for frozen_run in frozen_runs:
            frozen_run.resume_process()
            outcomes.append(frozen_run.wait_for_outcome())
        self._verify_table(*outcomes)
        return self._injected_faults

    def load_remaining_records(self):
        """Commit any open transaction, load one more hour, and require every record to be loaded."""
        with self._servers.restart_lock:
            self.topic.commit_transaction()
        self._start_round()
        self._verify_table(self._run_until_success(), is_last=True)

    def _start_round(self, **options):
        self._hour += 1
        with self._servers.restart_lock:
            self.topic.produce_hour(self._hour, **options)

    def _run_until_fault(self, fault):
        """Return a run that has got `fault` or has finished before it, and the outcome of any concurrent run."""
        self._engine_index += 1
        faulty_run = self._start_task(self._engine_index, fault)
        # A second run of the same window, or a manual run that starts in the previous hour.
        has_concurrent_run = self._task is not run_how_to and self._rng.random() < 0.15
        concurrent_run = has_concurrent_run and self._start_task(
            self._engine_index + 1, lookback_hours=self._rng.choice([0, 0.5])
        )
        if injected := faulty_run.wait_for_fault_point():
            self._injected_faults.append(injected)
            if fault.name.startswith("restart"):
                with self._servers.restart_lock, self._servers.inject_outage(fault.name.split()[1], faulty_run.stack):
                    faulty_run.inject_fault()
            else:
                faulty_run.inject_fault()
        if not concurrent_run:
            return faulty_run, None
        outcome = self._require_retryable(concurrent_run.wait_for_outcome())
        if injected and not outcome.error and self._is_quiescent():
            self._verify_table(outcome)
        return faulty_run, outcome

    def _is_quiescent(self):
        """After a fault during a statement, Spark may still be executing that statement."""
        return all(fault.name in ("kill", "freeze") and not fault.while_running for fault in self._injected_faults)

    def _start_task(self, engine_index, fault=None, lookback_hours=0):
        engine = self._servers.engines[engine_index % len(self._servers.engines)]
        with self._servers.restart_lock:
            return TaskProcess(engine, self._task, self._arguments, self._get_window(lookback_hours), fault)

    def _get_window(self, lookback_hours):
        return self._hour - lookback_hours, self._hour + 1

    def _run_until_success(self):
        for _ in range(MAX_ATTEMPTS):
            self._engine_index += 1
            if not (outcome := self._require_retryable(self._start_task(self._engine_index).wait_for_outcome())).error:
                return outcome
        raise self._build_violation(f"{MAX_ATTEMPTS} attempts failed: {outcome.error}")

    def _require_retryable(self, outcome):
        if outcome.is_non_retryable:
            raise self._build_violation(f"a transient fault caused a non-retryable error: {outcome.error}")
        return outcome

    def _build_violation(self, finding):
        faults = ", then ".join(map(str, self._injected_faults))
        return GuaranteeViolationError(
            f"{self._load_type} {self._table}, hour {self._hour}: {finding}; last faults: {faults}"
        )

    def _get_offset_ranges(self, outcome):
        offsets = outcome.result.get("offsets", {}).get(self.topic.name, {})
        return {int(partition): range(*bounds) for partition, bounds in offsets.items()}

    def _verify_results(self, outcomes):
        """Require each `rows_read` to match its offset ranges, and all end offsets to be equal. Return those."""
        end_offsets = []
        for outcome in outcomes:
            ranges = self._get_offset_ranges(outcome)
            positions = {position for position in self.topic.committed if position[1] in ranges.get(position[0], ())}
            min_count = len(positions - self.topic.find_superseded_positions())
            if ranges and not min_count <= outcome.result["rows_read"] <= len(positions):
                raise self._build_violation(f"{len(positions)} records were reported as {outcome.result}")
            end_offsets.append({partition: offsets.stop for partition, offsets in ranges.items()})
        if any(offsets != end_offsets[0] for offsets in end_offsets):
            raise self._build_violation(f"the attempts reported different end offsets: {end_offsets}")
        return end_offsets[0]

    def _verify_interrupted_table(self):
        """Check the table between a fault and the retry. An interrupted append may show a part of its rows."""

    def _verify_table(self, *outcomes, is_last=False):
        """Require the table to have exactly the records before the end offsets that the successful tasks reported."""
        self._loaded_offsets = self._verify_results([outcome for outcome in outcomes if not outcome.error])
        records = {
            position: record
            for position, record in sorted(self.topic.committed.items())
            if is_last or not self._loaded_offsets or position[1] < self._loaded_offsets.get(position[0], 0)
        }
        expected = {(*position, record.primary_key) for position, record in records.items()}
        if self._load_type == "upsert":
            newest = {record.primary_key: position for position, record in records.items()}
            expected = {row for row in expected if row[2] is None or newest[row[2]] == row[:2]}
        actual = Counter(self._fetch_rows())
        # Compaction explains a missing record only if it has never been in the table.
        superseded = self.topic.find_superseded_positions()
        optional = {row for row in expected - self._observed_rows if row[:2] in superseded}
        differences = {
            "duplicated": sorted(row for row, count in actual.items() if count > 1),
            "lost": sorted(expected - optional - actual.keys(), key=str),
            "unexpected": sorted(actual.keys() - expected, key=str),
        }
        if any(differences.values()):
            raise self._build_violation({name: rows for name, rows in differences.items() if rows})
        self._observed_rows |= actual.keys()

    def _fetch_rows(self):
        def build_query(session):
            quarantine = self._table.add_suffix("_quarantine")
            query = t"SELECT part, pos, k FROM {self._table}"
            if session.execute(t"SHOW TABLES IN {Identifier(quarantine.parts[0])} LIKE {quarantine.parts[-1]}"):
                session.execute(t"REFRESH TABLE {quarantine}")
                query += t" UNION ALL SELECT `partition`, `offset`, NULL FROM {quarantine}"
            return query

        return self._query_table(build_query)

    def _query_table(self, build_query):
        def fetch_rows(session):
            session.execute(t"REFRESH TABLE {self._table}")
            return session.execute(build_query(session))

        return self._servers.call_in_session(fetch_rows, self._rng.choice(self._servers.engines))
