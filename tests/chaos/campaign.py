"""Chooses the faults, and the statements at which to inject them."""

import random
from collections import Counter
from itertools import cycle, islice

from tests.chaos.compaction import CompactionScenario
from tests.chaos.rewrite import REWRITE_TASKS, RewriteScenario
from tests.chaos.scenario import TableScenario
from tests.chaos.topic import TOPIC_EVENTS
from tests.chaos.worker import CommitIndex, Fault

LOAD_TYPES = ("overwrite", "append", "dynamic", "upsert", "compact", *REWRITE_TASKS)
SCENARIO_CLASSES = {"compact": CompactionScenario} | dict.fromkeys(REWRITE_TASKS, RewriteScenario)
FAULT_WEIGHTS = {  # a restart is rare because it is slow, and it also interrupts the loads of the other campaigns
    "kill": 50,
    "freeze": 16,
    "terminate": 8,
    "disconnect spark": 12,
    "disconnect broker": 5,
    "restart metastore": 4,
    "restart namenode": 3,
    "restart spark": 1,
    "restart broker": 1,
}
RANDOM_FAULT_COUNT = 24  # in addition to a fault at every statement
FIRST_LOAD_WEIGHT = 0.3  # a fault in a table's first load needs a new table and topic
MAX_ATTEMPTS = 3  # a concurrent run or a topic event can make a load skip the chosen statement
MAX_UNREACHED_ROUNDS = 10


def draw_fault_names(names, count, seed):
    """Draw `count` of `names` in proportion to FAULT_WEIGHTS. A `count` of their total weight includes each name."""
    population = [name for name in names for _ in range(FAULT_WEIGHTS[name])]
    random.Random(seed).shuffle(population)
    return list(islice(cycle(population), count))


class Campaign:
    """Injects faults into one type of load."""

    def __init__(self, servers, load_type, seed, report=print):
        self._servers, self._load_type, self._seed, self._report = servers, load_type, seed, report
        self._rng = random.Random(f"{seed} {load_type} faults")
        self.fault_counts, self.event_counts, self.unreached_faults = Counter(), Counter(), []

    def inject_sample(self, names):
        """Inject exactly the faults `names`. Up to two of them follow another in its retries, which costs less."""
        if not (pending := list(names)):
            return
        scenario = self._create_scenario()
        first_load_keys, later_keys = scenario.load_hour(has_bad_record=True), scenario.load_hour()
        keys = [*later_keys, *(key for key in first_load_keys if key not in later_keys)]
        weights = [key.weight * (1 if key in later_keys else FIRST_LOAD_WEIGHT) for key in keys]
        unreached_rounds = 0
        while pending:
            [key] = self._rng.choices(keys, weights)
            statements = [key, *(CommitIndex(self._rng.randrange(5)) for _ in range(self._rng.randrange(3)))]
            faults = list(map(self._build_fault, pending, statements, strict=False))
            is_first_load = key not in later_keys and self._load_type not in REWRITE_TASKS
            has_bad_record = is_first_load or self._rng.random() < 0.15
            injected = self._run_round(None if is_first_load else scenario, faults, has_bad_record)
            for fault in injected:
                pending.remove(fault.name)
            unreached_rounds = 0 if injected else unreached_rounds + 1
            assert unreached_rounds < MAX_UNREACHED_ROUNDS, f"{self._load_type}: no load reaches {faults[0].name}"
        self._finish_scenario(scenario)

    def inject_at_every_statement(self, names):
        """Kill or freeze a load at each statement, and draw more faults from `names`. Seeds 1 and 2 are opposites."""
        scenario = self._create_scenario()
        first_load_keys = scenario.load_hour(has_bad_record=True)
        bad_record_keys = scenario.load_hour(has_bad_record=True)
        scenario.load_hour()
        clean_keys = scenario.load_hour()
        for fault in self._plan_faults(clean_keys):
            self.inject_fault(scenario, fault)
        self._finish_scenario(scenario)

        scenario = self._create_scenario()
        scenario.load_hour(has_bad_record=True)
        random_faults = [
            self._build_fault(name, self._rng.choice(bad_record_keys))
            for name in draw_fault_names(names, RANDOM_FAULT_COUNT, self._rng.random())
        ]
        for fault in self._plan_faults(bad_record_keys, clean_keys) + random_faults:
            self.inject_fault(scenario, fault, has_bad_record=True)
        self._finish_scenario(scenario)

        for fault in self._plan_faults(first_load_keys, bad_record_keys + clean_keys):
            self.inject_fault(None, fault, has_bad_record=True)

    def inject_fault(self, scenario, fault, *, has_bad_record=False):
        """Load hours until one reaches the fault's statement."""
        if not any(self._run_round(scenario, [fault], has_bad_record) for _ in range(MAX_ATTEMPTS)):
            self.unreached_faults.append(f"{self._load_type}: {fault}")

    def _run_round(self, scenario, faults, has_bad_record):
        """Load the next hour, or the first of a new table if `scenario` is None. Return the injected faults."""
        event = self._rng.choice([None, *TOPIC_EVENTS]) if scenario else None
        target = scenario or self._create_scenario()
        injected = target.load_hour_with_faults(faults, has_bad_record=has_bad_record, event=event)
        self.fault_counts.update(fault.name for fault in injected)
        if injected:
            self._report(f"{self._load_type}: {', then '.join(map(str, injected))}")
        return injected

    def _plan_faults(self, statement_keys, excluded_keys=()):
        keys = [key for key in statement_keys if key not in excluded_keys]
        return [self._build_fault(("kill", "freeze")[(self._seed + index) % 2], key) for index, key in enumerate(keys)]

    def _build_fault(self, name, statement_key):
        return Fault(name, statement_key, while_running=self._rng.random() < 0.5)

    def _create_scenario(self):
        scenario_class = SCENARIO_CLASSES.get(self._load_type, TableScenario)
        return scenario_class(self._servers, self._load_type, self._rng.random())

    def _finish_scenario(self, scenario):
        scenario.load_remaining_records()
        self.event_counts += scenario.topic.event_counts
