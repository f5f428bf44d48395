"""A part is one process of a stack. This module starts parts and waits until they are ready."""

import http.client
import signal
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sandfleet.devstack.addresses import LOOPBACK
from sandfleet.devstack.errors import StackError
from sandfleet.devstack.processes import ProcessTable

READY_SECONDS = 90
PROBE_SECONDS = 2
POLL_SECONDS = 0.05
MAX_ANSWER_BYTES = 8192


@dataclass(frozen=True, kw_only=True)
class Part:
    """One process of a stack: how to start it, and how to tell that it is ready."""

    name: str
    command: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    port: int
    ready_path: str | None = "/readyz"
    """None for a part that is ready once it accepts connections."""
    certificate: Path | None = None
    token: str | None = field(default=None, repr=False)
    needs: Sequence[str] = ()
    """Parts without which this one exits instead of waiting."""
    is_ready: Callable[[], bool] = lambda: True
    """For a part without a `ready_path` that accepts connections too early."""
    before_start: Callable[[], None] = lambda: None
    stop_signal: int = signal.SIGTERM
    user: int | None = None
    cwd: Path | None = None

    def spawn(self, processes: ProcessTable) -> None:
        self.before_start()
        processes.spawn(self.name, self.command, self.env, user=self.user, cwd=self.cwd)


def probe(part: Part) -> list[str] | None:
    """What the part says that it waits for: nothing if it is ready, None if it does not answer."""
    connection: http.client.HTTPConnection
    if part.certificate:
        tls = ssl.create_default_context(cafile=part.certificate)
        connection = http.client.HTTPSConnection(LOOPBACK, part.port, timeout=PROBE_SECONDS, context=tls)
    else:
        connection = http.client.HTTPConnection(LOOPBACK, part.port, timeout=PROBE_SECONDS)
    try:
        connection.connect()
        if part.ready_path is None:
            return [] if part.is_ready() else ["it is starting up"]
        headers = {"Authorization": f"Bearer {part.token}"} if part.token else {}
        connection.request("GET", part.ready_path, headers=headers)
        response = connection.getresponse()
        lines = response.read(MAX_ANSWER_BYTES).decode(errors="replace").splitlines()
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()
    if response.status == http.HTTPStatus.OK:
        return []
    # Kubernetes lists the checks that pass, too.
    return [line for line in lines if line and not line.startswith("[+]")] or [f"HTTP {response.status}"]


def wait_until_ready(
    parts: Sequence[Part], processes: ProcessTable, *, patience_seconds: float | None = None
) -> list[str]:
    """Fails as soon as any of the parts exits.

    With `patience_seconds`, parts that answer but stay unready for that long are accepted,
    and what they wait for is returned.
    """
    deadline = time.monotonic() + READY_SECONDS
    all_answering_since = None
    unready = list(parts)
    while True:
        answers = {part.name: probe(part) for part in unready}
        for part in parts:
            if not processes.find(part.name):
                raise StackError.with_log(f"{part.name} exited while starting", processes.log_path(part.name))
        unready = [part for part in unready if answers[part.name] != []]
        if not unready:
            return []
        now = time.monotonic()
        if patience_seconds is not None and None not in answers.values():
            all_answering_since = all_answering_since or now
            if now - all_answering_since >= patience_seconds:
                return [f"{name}: {line}" for name, lines in answers.items() for line in lines or ()]
        if now > deadline:
            name = unready[0].name
            reason = "; ".join(answers[name] or ["it does not answer"])
            problem = f"{name} was not ready within {READY_SECONDS} s ({reason})"
            raise StackError.with_log(problem, processes.log_path(name))
        time.sleep(POLL_SECONDS)
