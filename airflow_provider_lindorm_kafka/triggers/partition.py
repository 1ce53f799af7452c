"""Waits in the triggerer until a window is ready."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from ..core.errors import TopicNotFoundError
from ..core.kafka.credentials import has_secrets
from ..core.kafka.options import parse_kafka_options
from ..core.window import Window
from .base import PollingTrigger

if TYPE_CHECKING:
    from ..core.kafka.readiness import Readiness


@dataclass(kw_only=True, eq=False, repr=False)  # a repr would show kafka_options
class KafkaPartitionTrigger(PollingTrigger):
    """The readiness check of `KafkaPartitionSensor`, in all its modes.

    Airflow stores the arguments of a deferred task, so their names must not change.

    :param kafka_conn_id: the id of a `kafka` connection
    :param topics: the topic names, or none with `topic_pattern`
    :param window: the window's start and end, in epoch milliseconds
    :param grace: the milliseconds after the window's end to wait for Kafka partitions that have no later record
    :param on_idle_partition: "latest", "wait" or "fail", as for the sensor
    :param on_empty_topic: "load", "wait", "skip" or "fail", as for the sensor
    :param poke_interval: the seconds between two checks
    :param silent_fail: whether to continue after a retryable error; False by default
    :param lindorm_conn_id: the id of an optional `lindorm` connection, for `engine_only`; "lindorm_default" by default
    :param kafka_options: options for Spark's Kafka source, used only with `engine_only`; none by default
    :param session_conf: Spark settings, used only with `engine_only`; none by default. Only public ones are stored
    :param topic_pattern: a regular expression that each check matches against whole topic names; none by default
    """

    kafka_conn_id: str
    topics: Sequence[str]
    window: Sequence[int]
    grace: int
    on_idle_partition: str
    on_empty_topic: str
    kafka_options: Mapping[str, object] | None = None
    topic_pattern: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.topics, self.window = list(self.topics), list(self.window)

    def find_secret_argument(self) -> str | None:
        """Reading offsets needs no private setting of `session_conf`, such as a storage key."""
        return "kafka_options" if has_secrets(parse_kafka_options(self.kafka_options)) else None

    def check_window(self) -> Readiness:
        """Check the window once. This blocks."""
        from ..core.kafka.patterns import match_topics  # imported late to keep DAG parsing fast
        from ..core.kafka.readiness import Readiness, apply_sensor_policy
        from ..hooks import LindormHook

        self._hook = LindormHook(
            self.lindorm_conn_id,
            kafka_conn_id=self.kafka_conn_id,
            kafka_options=self.kafka_options,
            session_conf=self.session_conf,
        )
        if not self._hook.engine_only:  # they are unused and may contain secrets, so do not serialize them
            self.kafka_options = self.session_conf = None
        with self._hook.open_log() as kafka:
            pattern = self.topic_pattern
            if not (topics := match_topics(kafka, pattern) if pattern else self.topics):
                return Readiness(False, f"No topic matches topic_pattern={pattern!r} yet.")
            try:
                return apply_sensor_policy(
                    kafka,
                    topics,
                    Window(*self.window),
                    grace_ms=self.grace,
                    on_idle_partition=self.on_idle_partition,
                    on_empty_topic=self.on_empty_topic,
                )
            except TopicNotFoundError:
                if not pattern or match_topics(kafka, pattern) == topics:
                    raise
                return Readiness(False, f"A topic of topic_pattern={pattern!r} was deleted during the check.")

    def check_once(self) -> dict[str, Any] | None:
        if (readiness := self.check_window()).ready:
            return asdict(readiness)
        self.log.info("%s", readiness.reason)
        return None
