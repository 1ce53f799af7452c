import pytest
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException, TaskDeferred

from airflow_provider_lindorm_kafka.core.window import DAY, get_time_ms
from airflow_provider_lindorm_kafka.sensors import KafkaPartitionSensor
from tests.support.topics import make_context, make_time

parametrize_deferrable = pytest.mark.parametrize("deferrable", [False, True])


@pytest.fixture(scope="module")
def topic(topics):
    """Both partitions have a record in hour 0. After that, only partition 0 has any: in hours 1 and 3."""
    name = topics.create(2)
    topics.send(name, [(0, make_time(0), "x"), (1, make_time(0), "x"), (0, make_time(1), "x"), (0, make_time(3), "x")])
    return name


def build_sensor(topic, **arguments):
    return KafkaPartitionSensor(task_id="wait", topic=topic, **arguments)


@parametrize_deferrable
@pytest.mark.parametrize(("hour", "strategy", "empty"), [(0, "error", []), (1, "latest", [1]), (9, "latest", [0, 1])])
def test_sensor_with_ready_window_returns_empty_partitions(topic, deferrable, hour, strategy, empty):
    result = build_sensor(topic, deferrable=deferrable).execute(make_context(hour, hour + 1))
    assert result == {"strategy": strategy, "empty_partitions": empty}


@pytest.mark.parametrize(
    "arguments",
    [{"grace": "36500d"}, {"on_idle_partition": "wait"}, {"on_empty_topic": "wait"}, {"end": get_time_ms() + DAY}],
)
def test_sensor_with_unready_window_waits_or_defers(topic, arguments):
    assert not build_sensor(topic, **arguments).poke(make_context(2, 3)).is_done
    with pytest.raises(TaskDeferred) as deferred:
        build_sensor(topic, deferrable=True, timeout=90, **arguments).execute(make_context(2, 3))
    assert deferred.value.timeout.total_seconds() == 90


@parametrize_deferrable
def test_sensor_with_skip_skips_only_empty_window(topic, deferrable):
    sensor = build_sensor(topic, deferrable=deferrable, on_empty_topic="skip")
    assert sensor.execute(make_context(1, 2))
    with pytest.raises(AirflowSkipException, match="no record"):
        sensor.execute(make_context(2, 3))


@parametrize_deferrable
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"on_idle_partition": "fail"}, r"Partition 1 of \S+ has no record"),
        ({"on_empty_topic": "fail"}, "There is no record"),
        ({"on_empty_topic": "skipp"}, "Did you mean 'skip'"),
        ({"grace": "soon"}, "not a duration"),
        ({"end": make_time(2)}, "zero width"),
        ({"topic": "no-such-topic"}, "has no topic"),
    ],
)
def test_sensor_with_non_retryable_error_fails_without_retry(topic, deferrable, arguments, cause):
    with pytest.raises(AirflowFailException, match=cause):
        build_sensor(**{"topic": topic, "deferrable": deferrable} | arguments).execute(make_context(2, 3))


@parametrize_deferrable
def test_sensor_with_soft_fail_skips_empty_window(topic, deferrable):
    with pytest.raises(AirflowSkipException):
        build_sensor(topic, deferrable=deferrable, soft_fail=True, on_empty_topic="fail").execute(make_context(2, 3))
