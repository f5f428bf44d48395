"""Runs a kubeconfig's credential plugin. The Kubernetes client would log its failure and go on without it."""

import asyncio
import base64
import os
import sys
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import orjson

from sandfleet.kube.errors import CredentialsError
from sandfleet.kube.kubeconfig import Entry
from sandfleet.kube.resource import Json

PLUGIN_SECONDS = 30
# At a terminal it may wait for a login in a browser.
INTERACTIVE_SECONDS = 180
MAX_OUTPUT_BYTES = 1 << 20
MAX_COMPLAINT_CHARS = 300


@dataclass(frozen=True, repr=False)
class Proof:
    """A token or a client certificate that proves who we are."""

    authorization: str | None = None
    cert: bytes | None = None
    key: bytes | None = None
    expires_at: float | None = None
    """By the wall clock."""


async def run_plugin(user: Entry, cluster: Entry) -> Proof:
    plugin = user.fields["exec"]
    name = str(plugin["command"])
    at_terminal = os.isatty(0) and sys.stderr.isatty()
    is_interactive = at_terminal and plugin.get("interactiveMode") != "Never"
    spec: Json = {"interactive": is_interactive}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _describe(cluster)
    question = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec}
    variables = {str(each["name"]): str(each["value"]) for each in plugin.get("env") or ()}
    seconds = INTERACTIVE_SECONDS if at_terminal else PLUGIN_SECONDS
    try:
        async with asyncio.timeout(seconds):
            output = await _output_of(
                [str(user.directory / name) if os.sep in name else name, *map(str, plugin.get("args") or ())],
                {**os.environ, **variables, "KUBERNETES_EXEC_INFO": orjson.dumps(question).decode()},
                stdin=None if is_interactive else DEVNULL,
                stderr=None if at_terminal else PIPE,
            )
        return _read_answer(output)
    except TimeoutError:
        problem = f"did not finish in {seconds} s"
    except OSError as error:
        problem = f"cannot be run: {error.strerror}. {plugin.get('installHint') or ''}".strip()
    except CredentialsError as error:
        problem = str(error)
    raise CredentialsError(f"its credential plugin {name} {problem}")


def _describe(cluster: Entry) -> Json:
    fields = ("server", "tls-server-name", "proxy-url")
    described: Json = {name: value for name in fields if (value := cluster.text(name))}
    described["insecure-skip-tls-verify"] = cluster.is_set("insecure-skip-tls-verify")
    if authority := cluster.content("certificate-authority"):
        described["certificate-authority-data"] = base64.b64encode(authority).decode()
    for extension in cluster.fields.get("extensions") or ():
        if extension["name"] == "client.authentication.k8s.io/exec":
            described["config"] = extension["extension"]
    return described


async def _output_of(command: list[str], env: dict[str, str], stdin: int | None, stderr: int | None) -> bytes:
    transport, plugin = await asyncio.get_running_loop().subprocess_exec(
        _Output, *command, env=env, stdin=stdin, stdout=PIPE, stderr=stderr
    )
    try:
        await plugin.is_over.wait()
    finally:
        transport.close()  # This kills a plugin that still runs.
    if len(plugin.written[1]) > MAX_OUTPUT_BYTES:
        raise CredentialsError(f"printed over {MAX_OUTPUT_BYTES >> 20} MiB")
    if code := transport.get_returncode():
        lines = plugin.written[2].decode(errors="replace").strip().splitlines()
        complaint = "".join(filter(str.isprintable, lines[-1][:MAX_COMPLAINT_CHARS])) if lines else ""
        raise CredentialsError(f"exited with {code}" + (f": {complaint}" if complaint else ""))
    return bytes(plugin.written[1])


class _Output(asyncio.SubprocessProtocol):
    """Unlike `Process.communicate`, it keeps only so much, and its pipes can be closed at any time."""

    def __init__(self) -> None:
        self.written = {1: bytearray(), 2: bytearray()}
        self.is_over = asyncio.Event()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self.written[fd] += data
        del self.written[2][:-MAX_OUTPUT_BYTES]
        if len(self.written[1]) > MAX_OUTPUT_BYTES:
            self.is_over.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_over.set()


def _read_answer(output: bytes) -> Proof:
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        status = orjson.loads(output)["status"]
        token, cert, key = (status.get(n) or "" for n in ("token", "clientCertificateData", "clientKeyData"))
        expiry = status.get("expirationTimestamp")
        if token or (cert and key):
            return Proof(
                f"Bearer {token.strip()}" if token else None,
                cert.encode() or None,
                key.encode() or None,
                datetime.fromisoformat(expiry).timestamp() if expiry else None,
            )
    raise CredentialsError("did not print an ExecCredential with a token, or a certificate and its key")
