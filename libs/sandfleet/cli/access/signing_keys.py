"""`sandfleet signing-keys`: rotation in an installation of the chart, with no sandbox lost (G11)."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from sandfleet.cli.shared.hub import SystemNamespace, hub_command
from sandfleet.cli.shared.output import print_table
from sandfleet.kube import Conflict, Json, Kube, NotFound
from sandfleet.kube.resource import DEPLOYMENTS, PODS
from sandfleet.messages.base import format_precise_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.fleet.members import SANDBOXES_LABEL
from sandfleet.resources.keys.generated import SIGNING_KEYS, change_secret, new_signing_key, read_secret
from sandfleet.resources.keys.notes import note_keys
from sandfleet.resources.names import SYSTEM_NAMESPACE

ROLLOUT_SECONDS = 600
POLL_SECONDS = 0.5
# A gateway takes no new work this long after its deletion, though its streams may keep it for an hour.
LEAVING_SECONDS = 20
VERIFIERS = ("gateway", "claimer", "snapshot-keeper")
RESTARTED_AT = "kubectl.kubernetes.io/restartedAt"

app = typer.Typer(help="Rotate the keys that sign locks and tokens.", no_args_is_help=True)


@app.command("list")
@hub_command
async def list_keys(hub: Kube, system_namespace: SystemNamespace = SYSTEM_NAMESPACE) -> None:
    """Show each key, and how many of the hub's sandboxes depend on it."""
    ids, uses = map(_id, await _keys(hub, system_namespace)), await _uses(hub)
    rows = [(id_, "verifies" if place else "signs", uses[id_]) for place, id_ in enumerate(ids)]
    print_table([("KEY", "ROLE", "SANDBOXES"), *rows])


@app.command()
@hub_command
async def rotate(hub: Kube, system_namespace: SystemNamespace = SYSTEM_NAMESPACE) -> None:
    """Sign with a new key. The old ones still verify. It is safe to interrupt, and to run again."""
    key = new_signing_key()

    # Every replica must accept the key before any signs with it.
    await _change(hub, system_namespace, lambda keys: [*keys, key], *VERIFIERS)
    await _change(hub, system_namespace, lambda keys: [key, *(k for k in keys if k != key)], "claimer")
    typer.echo(f"{_id(key)} signs. Retire the older keys once their sandboxes have ended.")


@app.command()
@hub_command
async def retire(
    hub: Kube,
    key_id: Annotated[str, typer.Argument(metavar="KEY", help="The key's id.")],
    force: Annotated[
        bool,
        typer.Option("--force", help="Retire a key that is in use or has leaked. Cuts open streams off."),
    ] = False,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
) -> None:
    """Remove a key. Sandboxes that were claimed with it can no longer be reached, listed or released."""

    def without_it(keys: list[str]) -> list[str]:
        if key_id == _id(keys[0]):
            raise SandfleetError(Code.WRONG_STATE, f"{key_id} signs: rotate first")
        if key_id not in map(_id, keys):
            raise SandfleetError(Code.NOT_FOUND, f"the keys are {', '.join(map(_id, keys))}")
        return [key for key in keys if _id(key) != key_id]

    without_it(await _keys(hub, system_namespace))
    if not force and (count := (await _uses(hub))[key_id]):
        raise SandfleetError(Code.WRONG_STATE, f"{count} sandboxes depend on {key_id}: wait, or give --force")
    if not force and [host async for host in hub.items(names.PEDIA_CLUSTERS, labels=SANDBOXES_LABEL)]:
        message = "members' sandboxes are not counted: once none predates the rotation, give --force"
        raise SandfleetError(Code.WRONG_STATE, message)
    await _change(hub, system_namespace, without_it, *VERIFIERS, cut_off=force)
    typer.echo(f"retired {key_id}")


def _id(key: str) -> str:
    return key.partition(":")[0]


def _split(text: str) -> list[str]:
    return [key.strip() for key in text.split(",")]


async def _keys(hub: Kube, namespace: str) -> list[str]:
    if not (text := (await read_secret(hub, namespace, SIGNING_KEYS)).get("keys")):
        message = (
            f"there is no Secret {namespace}/{SIGNING_KEYS}. Without the chart, change --signing-keys by hand"
        )
        raise SandfleetError(Code.NOT_FOUND, message)
    return _split(text)


async def _uses(hub: Kube) -> Counter[str]:
    claimed = [obj["metadata"] async for obj in hub.items(names.SANDBOXES, labels=names.CLAIM_LABEL)]
    return Counter(m.get("annotations", {}).get(names.LOCK_ANNOTATION, "").partition(".")[0] for m in claimed)


async def _change(
    hub: Kube, namespace: str, change: Callable[[list[str]], list[str]], *services: str, cut_off: bool = False
) -> None:
    """With `cut_off`, no gateway goes on with the old keys, not even for its open streams."""
    before = set(map(_id, await _keys(hub, namespace)))
    labels = names.pods_of(*services)
    if not (deployments := [each async for each in hub.items(DEPLOYMENTS, namespace, labels=labels)]):
        message = f"no Deployment in {namespace} has the labels {labels}, so nothing would take the keys up"
        raise SandfleetError(Code.NOT_FOUND, message)
    stored = await change_secret(
        hub,
        namespace,
        SIGNING_KEYS,
        lambda values: values | {"keys": ",".join(change(_split(values["keys"])))},
    )
    after = set(map(_id, _split(stored["keys"])))
    await note_keys(hub, namespace, "SigningKey", created=after - before, revoked=before - after)
    stamp = format_precise_time(time.time())
    typer.echo(f"restarting {', '.join(each['metadata']['name'] for each in deployments)}", err=True)
    for each in deployments:
        patch = {"spec": {"template": {"metadata": {"annotations": {RESTARTED_AT: stamp}}}}}
        await hub.patch(DEPLOYMENTS, namespace, each["metadata"]["name"], patch)
    deadline = time.monotonic() + ROLLOUT_SECONDS
    leaving_since: dict[str, float] = {}

    async def is_awaited(pod: Json) -> bool:
        meta, now = pod["metadata"], time.monotonic()
        if "deletionTimestamp" not in meta or meta["labels"][names.COMPONENT_LABEL] != "gateway":
            return True
        if not cut_off:
            return now - leaving_since.setdefault(meta["uid"], now) <= LEAVING_SECONDS
        if meta["deletionGracePeriodSeconds"] > LEAVING_SECONDS:
            with suppress(NotFound, Conflict):
                await hub.delete(
                    PODS, namespace, meta["name"], uid=meta["uid"], grace_seconds=LEAVING_SECONDS
                )
        return True

    # By pod, since a Deployment counts as rolled out while its old pods still serve what they hold.
    while old := [
        pod["metadata"]["name"]
        async for pod in hub.items(
            PODS, namespace, labels=labels, fields="status.phase!=Failed,status.phase!=Succeeded"
        )
        if pod["metadata"].get("annotations", {}).get(RESTARTED_AT) != stamp and await is_awaited(pod)
    ]:
        if time.monotonic() > deadline:
            raise SandfleetError(
                Code.TIMEOUT, f"the pod {old[0]} has not been replaced in {ROLLOUT_SECONDS} s"
            )
        await asyncio.sleep(POLL_SECONDS)
