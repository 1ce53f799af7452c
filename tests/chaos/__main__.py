"""`make chaos`"""

import os
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer


def main(
    seed: int = 1,
    load: Annotated[
        list[str] | None,
        typer.Option(help="overwrite, append, dynamic, upsert, compact, replace or reload. Default: all."),
    ] = None,
    faults: Annotated[
        int | None, typer.Option(min=1, help="Inject exactly this many faults. Default: one at every statement.")
    ] = None,
    fault: Annotated[
        list[str] | None, typer.Option(help="Draw only these faults, such as kill or 'restart metastore'.")
    ] = None,
    storage: Literal["file", "hdfs", "s3"] = "hdfs",
    engines: Annotated[int, typer.Option(min=1, max=2, help="Retries and concurrent runs use the other one.")] = 2,
    directory: Annotated[Path | None, typer.Option(help="A new directory that keeps the servers' logs.")] = None,
):
    with tempfile.TemporaryDirectory() as home:
        os.environ.update(AIRFLOW_HOME=home, AIRFLOW__LOGGING__LOGGING_LEVEL="CRITICAL")  # read on import
        os.environ.setdefault("JAVA_TOOL_OPTIONS", "-XX:TieredStopAtLevel=1")
        from tests.chaos.campaign import FAULT_WEIGHTS, LOAD_TYPES, Campaign, draw_fault_names
        from tests.chaos.servers import Servers
        from tests.cluster.cluster import run_cluster

        load_types = load or LOAD_TYPES
        names = fault or [name for name in FAULT_WEIGHTS if name != "restart namenode" or storage == "hdfs"]
        if unknown := {*load_types} - {*LOAD_TYPES} | {*names} - {*FAULT_WEIGHTS}:
            raise typer.BadParameter(f"{', '.join(sorted(unknown))} is neither a load type nor a fault.")
        drawn_names, start_time = draw_fault_names(names, faults or 0, seed), time.monotonic()

        def report(line):
            print(f"{time.monotonic() - start_time:4.0f} s  {line}", flush=True)

        with run_cluster(directory, engines, storage) as cluster, Servers(*cluster.engines, cluster=cluster) as servers:
            campaigns = [Campaign(servers, load_type, seed, report) for load_type in load_types]
            runs = [
                partial(campaign.inject_sample, drawn_names[index :: len(campaigns)])
                if faults
                else partial(campaign.inject_at_every_statement, names)
                for index, campaign in enumerate(campaigns)
            ]
            with ThreadPoolExecutor(len(runs)) as pool:
                list(pool.map(_run_campaign, runs))
    fault_counts = sum((campaign.fault_counts for campaign in campaigns), Counter())
    report(f"No record was lost or duplicated under {fault_counts.total()} faults on {storage}: {dict(fault_counts)}")
    print(f"Topic events: {dict(sum((campaign.event_counts for campaign in campaigns), Counter()))}")
    for campaign in campaigns:
        for description in campaign.unreached_faults:
            print(f"Never reached: {description}")


def _run_campaign(run):
    try:
        run()
    except Exception:
        traceback.print_exc()  # immediately, since the other campaigns continue for minutes
        raise


if __name__ == "__main__":
    typer.run(main)
