"""How to tell that Prefect's server is out."""

import httpx
from prefect import get_client

OUTAGES = (httpx.HTTPError,)
"""What Prefect's client raises then. A job reads and writes through other libraries, which raise OSError."""


def check_server() -> None:
    """With a client of its own: one that has been connected before tries again for a minute."""
    with get_client(httpx_settings={"timeout": 10}, sync_client=True) as client:
        if error := client.api_healthcheck():
            raise error


def server_answers() -> bool:
    try:
        check_server()
    except (*OUTAGES, RuntimeError):  # the second when Prefect's temporary server does not start
        return False
    return True
