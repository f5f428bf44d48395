"""Imports the agent, and leaves out of its memory what it does not need."""

import os
from collections.abc import Callable
from typing import NoReturn


def load_main() -> Callable[..., NoReturn]:
    # aiohttp loads every trusted certificate as it is imported, which takes 2 MB. The agent speaks no TLS.
    certificates = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    try:
        from sandfleet.agent.main import main
    finally:
        if certificates is None:
            del os.environ["SSL_CERT_FILE"]
        else:
            os.environ["SSL_CERT_FILE"] = certificates
    return main
