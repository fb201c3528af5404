"""Which Prefect server there is, and a local one where there is none."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ormf.errors import OrmfError

_START_SECONDS = 120


def configured_server() -> str | None:
    """Importing Prefect takes seconds, so it is asked only when one of its settings files could name a server."""
    if url := os.environ.get("PREFECT_API_URL"):
        return url
    home = Path(os.environ.get("PREFECT_HOME", "~/.prefect")).expanduser()
    profiles = Path(os.environ.get("PREFECT_PROFILES_PATH", home / "profiles.toml"))
    marks = {profiles: b"PREFECT_API_URL", Path(".env"): b"PREFECT_API_URL"}
    marks |= {Path("prefect.toml"): b"url", Path("pyproject.toml"): b"[tool.prefect"}
    if not any(path.is_file() and mark in path.read_bytes() for path, mark in marks.items()):
        return None
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


def check_server() -> None:
    """Refuse in one line if the configured server does not answer."""
    from prefect import get_client

    from ormf.pipeline.sources.files import redact

    with get_client(sync_client=True) as client:
        if client.api_healthcheck() is not None:
            url = redact(str(client.api_url))
            raise OrmfError(f"No Prefect server answers at {url}; start it, or unset PREFECT_API_URL.")


@contextmanager
def local_server(port: int) -> Iterator[str]:
    """A Prefect server on loopback, with its database in Prefect's home folder. Yields its API's URL."""
    import httpx

    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError):
        raise OrmfError(
            f"Port {port} is not free; give another with --port, or set PREFECT_API_URL to use a running server."
        ) from None
    url = f"http://127.0.0.1:{port}/api"
    command = [
        sys.executable,
        "-P",
        "-m",
        "prefect",
        "server",
        "start",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | {"PREFECT_API_URL": url},
            start_new_session=True,  # so that it outlives Ctrl-C for long enough to record the last run
        )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while True:
                try:
                    httpx.get(f"{url}/health", trust_env=False).raise_for_status()
                    break
                except httpx.HTTPError:
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise OrmfError(
                            "The Prefect server did not start; run `prefect server start` to see why."
                        ) from None
                    time.sleep(0.3)
            yield url
        finally:
            server.terminate()
            try:
                server.wait(15)
            except subprocess.TimeoutExpired:
                server.kill()
