"""Waits until a window of a topic is complete."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import PokeReturnValue, conf
from airflow.sdk.exceptions import AirflowSkipException

from ..core.arguments import parse_topic_pattern, parse_topics, require_topic_or_pattern
from ..core.window import DurationInput, TimestampInput, parse_duration
from ..task import OpaqueAttribute, fail_without_retry, get_run_window, get_task_timezone
from ..triggers import KafkaPartitionTrigger
from .base import DeferrableSensor

if TYPE_CHECKING:
    from ..core.kafka.readiness import Readiness


class KafkaPartitionSensor(DeferrableSensor):
    """Succeeds once every Kafka partition has a record after the window's end, or `grace` after that end.

    It returns `empty_partitions`, those with no record at or after the window's start, and `strategy`: "latest" if
    there are any, else "error". Pass `sensor.output["strategy"]` to a load as its `offset_strategy`.

    :param topic: a topic name, a list of names, or a comma-separated string; required unless `topic_pattern` is set
    :param topic_pattern: instead of `topic`, a regular expression for whole topic names; none by default. The sensor
        waits until one matches
    :param start: the window's inclusive start: a datetime, year-first text, epoch milliseconds, or "earliest" for all
        time before `end`; by default the run's
    :param end: the window's exclusive end, in the same forms as `start`; by default the run's. Without a data interval,
        that is the window of the loads that directly follow the sensor, or else the time since the DAG's previous tick
    :param grace: how long after the window's end to wait for Kafka partitions that have no later record: a
        timedelta, seconds, or text such as "90s"
    :param on_idle_partition: if a Kafka partition has no record at or after `start`: "latest" (default) succeeds,
        "wait" keeps waiting, "fail" fails
    :param on_empty_topic: if the window has no record: "load" (default) succeeds, "wait" keeps waiting, "skip"
        skips the task, "fail" fails
    :param deferrable: whether to wait in the triggerer; by default Airflow's `[operators] default_deferrable`
    :param kafka_conn_id: the id of a `kafka` connection
    :param lindorm_conn_id: the id of a `lindorm` connection. It is optional, and with `engine_only` the sensor
        queries Spark instead of the brokers
    :param kafka_options: options for Spark's Kafka source, used only with `engine_only`; not templated
    :param session_conf: Spark settings, used only with `engine_only`; not templated
    """

    template_fields: Sequence[str] = ("topic", "topic_pattern", "start", "end", "kafka_conn_id", "lindorm_conn_id")

    kafka_options = OpaqueAttribute()
    session_conf = OpaqueAttribute()

    def __init__(
        self,
        *,
        topic: str | Sequence[str] | None = None,
        topic_pattern: str | None = None,
        start: TimestampInput | None = None,
        end: TimestampInput | None = None,
        grace: DurationInput = "5m",
        on_idle_partition: str = "latest",
        on_empty_topic: str = "load",
        deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False),
        kafka_conn_id: str = "kafka_default",
        lindorm_conn_id: str = "lindorm_default",
        kafka_options: Mapping[str, object] | None = None,
        session_conf: Mapping[str, object] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.multiple_outputs = True  # pushes one XCom per key, which `output["strategy"]` pulls
        require_topic_or_pattern(topic, topic_pattern)
        self.topic = topic
        self.topic_pattern = topic_pattern
        self.start = start
        self.end = end
        self.grace = grace
        self.on_idle_partition = on_idle_partition
        self.on_empty_topic = on_empty_topic
        self.deferrable = deferrable
        self.kafka_conn_id = kafka_conn_id
        self.lindorm_conn_id = lindorm_conn_id
        self.kafka_options = kafka_options
        self.session_conf = session_conf

    def poke(self, context: Mapping[str, Any]) -> PokeReturnValue:
        with fail_without_retry():
            readiness = self._create_trigger(context).check_window()
        return PokeReturnValue(readiness.ready, self._report_readiness(readiness))

    def _create_trigger(self, context: Mapping[str, Any]) -> KafkaPartitionTrigger:
        loads = list(self.downstream_list) if self.has_dag() else []
        window = get_run_window(context, self.start, self.end, get_task_timezone(self), self, loads)
        pattern = parse_topic_pattern(self.topic_pattern)
        trigger = self._active_trigger = KafkaPartitionTrigger(
            kafka_conn_id=self.kafka_conn_id,
            topics=() if pattern else parse_topics(self.topic),
            topic_pattern=pattern,
            window=(window.start_ms, window.end_ms),
            grace=parse_duration("grace", self.grace),
            on_idle_partition=self.on_idle_partition,
            on_empty_topic=self.on_empty_topic,
            poke_interval=self.poke_interval,
            silent_fail=self.silent_fail,
            lindorm_conn_id=self.lindorm_conn_id,
            kafka_options=self.kafka_options,
            session_conf=self.session_conf,
        )
        return trigger

    def _report_event(self, event: Mapping[str, Any]) -> dict[str, Any]:
        from ..core.kafka.readiness import Readiness  # imported late to keep DAG parsing fast

        return self._report_readiness(Readiness(**event))

    def _report_readiness(self, readiness: Readiness) -> dict[str, Any]:
        if readiness.skip:
            raise AirflowSkipException(readiness.reason)
        self.log.info("%s", readiness.reason)
        return readiness.to_dict()
