"""`sandfleet sealing-keys`: rotation of the keys that encrypt owners' secrets."""

from collections import Counter
from contextlib import suppress
from typing import Annotated

import typer

from sandfleet.cli.shared.hub import SystemNamespace, hub_command
from sandfleet.cli.shared.output import print_table
from sandfleet.kube import Conflict, Json, Kube, NotFound
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.keys.generated import Values, change_secret, new_signing_key, read_secret
from sandfleet.resources.keys.notes import note_keys
from sandfleet.resources.keys.sealing import FIELD, SECRET_NAME, SealingKeys, Unreadable, key_id_of
from sandfleet.resources.names import SECRET_SETS, SYSTEM_NAMESPACE

app = typer.Typer(help="Rotate the keys that encrypt owners' secrets.", no_args_is_help=True)


@app.command("list")
@hub_command
async def list_keys(hub: Kube, system_namespace: SystemNamespace = SYSTEM_NAMESPACE) -> None:
    """Show each key, and how many owners depend on it. Fail if a key is lost."""
    keys = _keys(await read_secret(hub, system_namespace, SECRET_NAME))
    uses = await _uses(hub)
    ids = keys.key_ids if keys else []
    rows = [(id_, "opens" if place else "seals", uses[id_]) for place, id_ in enumerate(ids)]
    print_table([("KEY", "ROLE", "OWNERS"), *rows])
    await check_none_is_lost(hub, system_namespace)


@app.command()
@hub_command
async def rotate(hub: Kube, system_namespace: SystemNamespace = SYSTEM_NAMESPACE) -> None:
    """Seal every owner's key with a new key. It is safe to interrupt, and to run again."""
    await check_none_is_lost(hub, system_namespace)
    key = new_signing_key()

    def with_it(values: Values) -> Values:
        return values | {FIELD: ",".join(filter(None, (key, values.get(FIELD))))}

    keys = _keys(await change_secret(hub, system_namespace, SECRET_NAME, with_it))
    assert keys
    await note_keys(hub, system_namespace, "SealingKey", created=keys.key_ids[:1])
    for secret_set in [each async for each in hub.items(SECRET_SETS)]:
        await _rewrap(hub, keys, secret_set)
    typer.echo(f"{keys.key_ids[0]} seals. Back up the Secret {SECRET_NAME}, and then retire the older keys.")


@app.command()
@hub_command
async def retire(
    hub: Kube,
    key_id: Annotated[str, typer.Argument(metavar="KEY", help="The key's id.")],
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
) -> None:
    """Remove a key. It is refused while an owner's secrets depend on the key."""
    uses = await _uses(hub)

    def without_it(values: Values) -> Values:
        ids = keys.key_ids if (keys := _keys(values)) else []
        if key_id not in ids:
            raise SandfleetError(Code.NOT_FOUND, f"the keys are: {', '.join(ids) or 'none'}")
        if key_id == ids[0] or uses[key_id]:
            raise SandfleetError(Code.WRONG_STATE, f"{key_id} is in use: rotate first")
        pairs = zip(ids, values[FIELD].split(","), strict=True)
        return values | {FIELD: ",".join(pair for id_, pair in pairs if id_ != key_id)}

    await change_secret(hub, system_namespace, SECRET_NAME, without_it)
    await note_keys(hub, system_namespace, "SealingKey", revoked=[key_id])
    typer.echo(f"retired {key_id}")


async def check_none_is_lost(hub: Kube, namespace: str) -> None:
    """Raises `data_loss`, with the SecretSets that no key opens."""
    secret_sets = [each async for each in hub.items(SECRET_SETS)]
    keys = _keys(await read_secret(hub, namespace, SECRET_NAME))  # Second, so that it is no older.
    if lost := [each["metadata"]["name"] for each in secret_sets if not _opens(keys, each["spec"])]:
        raise SandfleetError(
            Code.DATA_LOSS,
            f"these SecretSets are lost, since no key opens them: {' '.join(lost)}. Restore the Secret "
            f"{namespace}/{SECRET_NAME}, or give them up with `kubectl delete secretset NAME`",
        )


def _keys(values: Values) -> SealingKeys | None:
    try:
        return SealingKeys(values[FIELD]) if values.get(FIELD) else None
    except ValueError as error:
        raise SandfleetError(Code.DATA_LOSS, f"Secret {SECRET_NAME}: {FIELD} {error}") from None


def _opens(keys: SealingKeys | None, spec: Json) -> bool:
    with suppress(Unreadable):
        return bool(keys and keys.unwrap(spec["key"], spec["owner"]))
    return False


async def _uses(hub: Kube) -> Counter[str]:
    return Counter([key_id_of(each["spec"]["key"]) async for each in hub.items(SECRET_SETS)])


async def _rewrap(hub: Kube, keys: SealingKeys, secret_set: Json | None) -> None:
    while secret_set:
        meta, spec = secret_set["metadata"], secret_set["spec"]
        try:
            patch = {"spec": {"key": keys.rewrap(spec["key"], spec["owner"])}}
            await hub.patch(SECRET_SETS, "", meta["name"], patch, version=meta["resourceVersion"])
            return
        except Unreadable:
            raise SandfleetError(Code.CONFLICT, "the keys were changed meanwhile: run this again") from None
        except (Conflict, NotFound):
            secret_set = await hub.get(SECRET_SETS, "", meta["name"])
