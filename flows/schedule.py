"""`ormf schedule`: serve a job file's job until stopped."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import prefect
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy
from prefect.settings import PREFECT_API_URL, PREFECT_CLIENT_MAX_RETRIES, temporary_settings
from prefect.types.entrypoint import EntrypointType

from ormf.errors import OrmfError
from ormf.flows.definitions import flow_for
from ormf.flows.job_file import ScheduledJob, read_job_file
from ormf.flows.outages import server_answers
from ormf.flows.server import configured_server, local_server
from ormf.pipeline.sources.files import redact

_POLL_SECONDS = 5
# Prefect's runner kills its runs when three polls in a row fail. With delays that double, these take seven hours.
_PATIENCE: dict[Any, int] = {PREFECT_CLIENT_MAX_RETRIES: 12}


def deployment_for(job: ScheduledJob) -> Any:
    """A run that falls due while another is under way is cancelled: the next one takes what it would have."""
    return flow_for(job.entry.name).to_deployment(
        job.name,
        schedules=[job.schedule],
        parameters=job.parameters,
        concurrency_limit=ConcurrencyLimitConfig(
            limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW
        ),
        entrypoint_type=EntrypointType.MODULE_PATH,
    )


def _serve_until_stopped(job: ScheduledJob, url: str, say: Callable[[str], None]) -> None:
    deployment = deployment_for(job)
    when = getattr(job.schedule, "cron", None) or f"every {getattr(job.schedule, 'interval', '')}"
    say(
        f"Serving {deployment.flow_name}/{job.name} ({when}). Runs appear at {redact(url).removesuffix('/api')}"
    )
    say("Press Ctrl-C to stop.")
    while True:
        try:
            with temporary_settings(set_defaults=_PATIENCE):
                prefect.serve(deployment, print_starting_message=False, query_seconds=_POLL_SECONDS)
            return
        except Exception:  # the runner has given up on its server, which it does with various errors
            if server_answers():
                raise
        say("The Prefect server does not answer. The schedule goes on when it does.")
        while not server_answers():
            time.sleep(_POLL_SECONDS)


def serve(job_file: str, port: int, say: Callable[[str], None]) -> None:
    job = read_job_file(job_file)
    os.chdir(Path(job_file).expanduser().resolve().parent)  # options may name files too
    with ExitStack() as stack:
        url = configured_server()
        if url is None:
            say("Starting a Prefect server on this machine ...")
            url = stack.enter_context(local_server(port))
            stack.enter_context(temporary_settings({PREFECT_API_URL: url}))
        if not server_answers():
            raise OrmfError(
                f"No Prefect server answers at {redact(url)}; start it, or unset PREFECT_API_URL."
            )
        _serve_until_stopped(job, url, say)
