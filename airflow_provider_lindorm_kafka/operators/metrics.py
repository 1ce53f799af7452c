"""Sends a load's metrics through Airflow's StatsD or OpenTelemetry client."""

import re
from collections.abc import Mapping
from datetime import timedelta

from airflow.sdk.observability import stats

from ..assets import normalize_table_name
from ..core.sql.template import TableName


def send_metrics(table: TableName, counts: Mapping[str, int], gauges: Mapping[str, int], duration: timedelta) -> None:
    table = normalize_table_name(table)
    name_segment = re.sub(r"[^a-z0-9_-]", "_", "__".join(table.parts))
    # Each metric is sent with a tag and with the table in its name, because plain StatsD drops tags.
    for prefix, tags in (("lindorm_kafka", {"table": str(table)}), (f"lindorm_kafka.{name_segment}", {})):
        for name, count in counts.items():
            stats.incr(f"{prefix}.{name}", count, tags=tags)
        for name, value in gauges.items():
            stats.gauge(f"{prefix}.{name}", value, tags=tags)
        stats.timing(f"{prefix}.duration", duration, tags=tags)
