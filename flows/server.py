"""Which Prefect server there is, and a local one where there is none."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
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


class _LocalServer:
    """Prefect's server as a child process, started again whenever it dies."""

    def __init__(self, port: int) -> None:
        self.port, self.url = port, f"http://127.0.0.1:{port}/api"
        self.closing = threading.Event()
        self.keeper = threading.Thread(target=self._keep_alive, name="ormf-server", daemon=True)
        self.process = self._start()

    def _start(self) -> subprocess.Popen[bytes]:
        return subprocess.Popen(
            [sys.executable, *f"-P -m prefect server start --host 127.0.0.1 --port {self.port}".split()],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PREFECT_API_URL": self.url},
            start_new_session=True,  # so that it outlives Ctrl-C for long enough to record the last run
        )

    def _keep_alive(self) -> None:
        while not self.closing.wait(1):
            if self.process.poll() is not None:
                self.process = self._start()

    def wait_until_up(self) -> None:
        import httpx

        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                httpx.get(f"{self.url}/health", trust_env=False).raise_for_status()
                self.keeper.start()
                return
            time.sleep(0.3)
        raise OrmfError("The Prefect server did not start; run `prefect server start` to see why.")

    def close(self) -> None:
        self.closing.set()
        if self.keeper.is_alive():
            self.keeper.join()
        self.process.terminate()
        try:
            self.process.wait(15)
        except subprocess.TimeoutExpired:
            self.process.kill()


@contextmanager
def local_server(port: int) -> Iterator[str]:
    """A Prefect server on loopback, with its database in Prefect's home folder. Yields its API's URL."""
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except (OSError, OverflowError):
        raise OrmfError(
            f"Port {port} is not free; give another with --port, or set PREFECT_API_URL to use a running server."
        ) from None
    with closing(_LocalServer(port)) as server:
        server.wait_until_up()
        yield server.url
