"""Ways to run the jobs: a Prefect flow for each, schedules, and the command line.

The flows are `factorize`, `separate`, `apply`, `denoise`, `network_learn`, `network_reconstruct` and
`network_score`. Each takes the paths and options of its command.
"""

import os
from importlib import import_module
from typing import Any

# Before Prefect is imported: even its temporary server reports home, and a cold start can take a minute.
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
os.environ.setdefault("PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS", "120")


def __getattr__(name: str) -> Any:
    from ormf.pipeline.catalog import JOBS

    for entry in JOBS.values():
        if entry.identifier == name:
            return import_module("ormf.flows.definitions").flow_for(entry.name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
