"""Where tenants' accounts are kept, and how a NATS server learns of them."""

import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

from sandfleet.kube import Kube
from sandfleet.kube.errors import NotFound
from sandfleet.kube.resource import PODS
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.keys.generated import NATS_TENANTS, TENANTS_FILE, Values, change_secret, read_secret
from sandfleet.resources.keys.notes import note_keys
from sandfleet.runtime.nats_accounts import TENANT_PREFIX, tenants_file

# A Secret holds 1 MiB.
MAX_TENANTS = 500


def _passwords(values: Values) -> Values:
    return {k.removeprefix(TENANT_PREFIX): v for k, v in values.items() if k.startswith(TENANT_PREFIX)}


async def read_tenants(hub: Kube, namespace: str) -> Values:
    """Each owner's password."""
    if not (values := await read_secret(hub, namespace, NATS_TENANTS)):
        message = (
            f"there is no Secret {namespace}/{NATS_TENANTS}: "
            "give Sandfleet's --system-namespace, or run `sandfleet install --secrets`"
        )
        raise SandfleetError(Code.NOT_FOUND, message)
    return _passwords(values)


async def change_tenants(hub: Kube, namespace: str, change: Callable[[Values], Values]) -> Values:
    before = await read_tenants(hub, namespace)  # A new Secret would lock every present tenant out.

    def with_file(values: Values) -> Values:
        before.clear()
        before.update(_passwords(values))
        passwords = change(_passwords(values))
        if len(passwords) > MAX_TENANTS:
            raise SandfleetError(Code.QUOTA_EXCEEDED, f"there are {MAX_TENANTS} tenants, which is the limit")
        users = {TENANT_PREFIX + owner: password for owner, password in passwords.items()}
        return users | {TENANTS_FILE: tenants_file(passwords)}

    after = _passwords(await change_secret(hub, namespace, NATS_TENANTS, with_file))
    created = [owner for owner in after if after[owner] != before.get(owner)]
    revoked = [owner for owner in before if before[owner] != after.get(owner)]
    await note_keys(hub, namespace, "NatsPassword", created=created, revoked=revoked, of_owners=True)
    return after


async def refresh_bundled_server(hub: Kube, namespace: str, stamp: str) -> bool:
    """Whether there is one. A kubelet refreshes a pod's Secrets when the pod changes, else in a minute."""
    pods = [pod["metadata"]["name"] async for pod in hub.items(PODS, namespace, labels=names.pods_of("nats"))]
    for pod in pods:
        try:
            await hub.patch(
                PODS, namespace, pod, {"metadata": {"annotations": {"sandfleet.io/tenants": stamp}}}
            )
        except NotFound:
            continue
    return bool(pods)


async def write_for_server(hub: Kube, namespace: str, path: Path, pid_file: Path | None) -> None:
    written = None
    try:
        # Until it is current, since another command may be writing an older one.
        while (text := tenants_file(await read_tenants(hub, namespace))) != written:
            _replace(path, written := text)
        if pid_file:
            _reload(pid_file)
    except OSError as error:
        message = f"the tenant is stored, but NATS was not told: {error}. Mend that, and run this again"
        raise SandfleetError(Code.UNAVAILABLE, message) from None


def _replace(path: Path, text: str) -> None:
    """In one step. The new file has the old one's owner and mode, so that the server can still read it."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f".{path.name}", delete=False) as draft:
        try:
            draft.write(text)
            draft.flush()
            if path.exists():
                old = path.stat()
                os.chown(draft.name, old.st_uid, old.st_gid)
                Path(draft.name).chmod(old.st_mode)
            Path(draft.name).replace(path)
        finally:
            Path(draft.name).unlink(missing_ok=True)


def _reload(pid_file: Path) -> None:
    pid = next(iter(pid_file.read_text().split()), "")
    # A stale file may name another program by now, which SIGHUP would end.
    command = Path("/proc", pid, "comm")
    if (
        not pid.isdecimal()
        or not int(pid)
        or (Path("/proc/self").exists() and "nats" not in command.read_text())
    ):
        raise ProcessLookupError(f"{pid_file} names no running NATS server")
    os.kill(int(pid), signal.SIGHUP)
