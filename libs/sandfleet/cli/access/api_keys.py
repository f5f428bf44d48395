"""`sandfleet keys`: who may use the E2B API."""

import asyncio
from collections.abc import Iterable
from typing import Annotated

import typer

from sandfleet.cli.access import owner_objects
from sandfleet.cli.shared.hub import SystemNamespace, hub_command
from sandfleet.cli.shared.options import Output
from sandfleet.cli.shared.output import Format, print_json, print_table, printable
from sandfleet.kube import Json, Kube
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import is_dns_label, quoted
from sandfleet.messages.subjects import IDENTIFIER_RULE, is_identifier
from sandfleet.resources.keys.api_keys import (
    CACHED_SECONDS,
    ApiKey,
    new_key,
    read_keys,
    remove_keys,
    store_key,
)
from sandfleet.resources.keys.generated import NATS_TENANTS, read_secret
from sandfleet.resources.names import SYSTEM_NAMESPACE
from sandfleet.runtime.nats_accounts import TENANT_PREFIX

app = typer.Typer(help="Create, list and revoke keys for the E2B API.", no_args_is_help=True)


Name = Annotated[str, typer.Argument(help="The key's name.")]


@app.command()
@hub_command
async def create(
    hub: Kube,
    name: Name,
    owner: Annotated[
        str | None, typer.Option(help="The owner that the key acts as. By default NAME.")
    ] = None,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="Its pools' namespace.")] = "default",
    max_sandboxes: Annotated[
        int | None, typer.Option(min=0, help="How many sandboxes the key's owner may hold at once.")
    ] = None,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
    output: Output = Format.TABLE,
) -> None:
    """Print a new key, once. Only its hash is stored."""
    key, grant = new_key(), ApiKey(name=name, owner=name if owner is None else owner, namespace=namespace)
    for hint, value in (("NAME", name), ("--owner", grant.owner)):
        if not is_identifier(value):
            raise typer.BadParameter(f"{quoted(value)} must be {IDENTIFIER_RULE}", param_hint=hint)
    if not is_dns_label(namespace):
        raise typer.BadParameter(f"{quoted(namespace)} is not a namespace's name", param_hint="--namespace")

    others = (await read_keys(hub, system_namespace)).values()
    if any(other.name == name for other in others):
        raise SandfleetError(Code.CONFLICT, f"a key named {name} exists; revoke it, or choose another name")
    sharing = [o.name for o in others if (o.owner, o.namespace) == (grant.owner, namespace)]
    if sharing and owner is None:
        message = f"the key {sharing[0]} acts as {name}; to share its sandboxes, give --owner {name}"
        raise SandfleetError(Code.CONFLICT, message)
    present = await owner_objects.read_spec(hub, grant.owner)
    if present.get("revoked"):
        message = f"{grant.owner} was removed; `sandfleet owners add` admits it again"
        raise SandfleetError(Code.FORBIDDEN, message)
    if max_sandboxes is not None:
        await owner_objects.set_fields(hub, grant.owner, {"maxSandboxes": max_sandboxes})
    elif await _is_unknown(hub, system_namespace, grant.owner, present, others):
        limit = {"fallbackMaxSandboxes": owner_objects.FALLBACK_MAX_SANDBOXES}
        await owner_objects.set_fields(hub, grant.owner, limit)
    await store_key(hub, system_namespace, key, grant)

    if output is Format.JSON:
        print_json(grant.plain() | {"key": key})
        return
    typer.echo(key)
    shares = printable(f" It shares its sandboxes with {', '.join(sharing)}.") if sharing else ""
    typer.echo(f"Acts as {grant.owner} in {namespace}, and is not shown again.{shares}", err=True)


@app.command("list")
@hub_command
async def list_keys(
    hub: Kube, system_namespace: SystemNamespace = SYSTEM_NAMESPACE, output: Output = Format.TABLE
) -> None:
    """Show each key's name, owner and namespace."""
    keys = sorted((await read_keys(hub, system_namespace)).values(), key=lambda key: key.name)
    if output is Format.JSON:
        print_json({"keys": [key.plain() for key in keys]})
    else:
        rows = [(key.name, key.owner, key.namespace, key.created_at) for key in keys]
        print_table([("NAME", "OWNER", "NAMESPACE", "CREATED"), *rows])


@app.command()
@hub_command
async def revoke(
    hub: Kube,
    name: Name,
    keep_tokens: Annotated[
        bool, typer.Option("--keep-tokens", help="Leave its sandboxes' tokens valid, as when replacing it.")
    ] = False,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
) -> None:
    """Delete a key, and revoke the tokens of the sandboxes that it could see. The sandboxes stay."""
    named = {each: key for each, key in (await read_keys(hub, system_namespace)).items() if key.name == name}
    if not named:
        raise SandfleetError(Code.NOT_FOUND, f"there is no key named {quoted(name)}")
    # Before the key goes, in case this is interrupted, and again once it can fetch no new token.
    if not keep_tokens:
        await _revoke_tokens(hub, named.values())
    await remove_keys(hub, system_namespace, list(named))
    if not keep_tokens:
        await asyncio.sleep(CACHED_SECONDS)
        for owner, spec in (await _revoke_tokens(hub, named.values())).items():
            await owner_objects.wait_until_revoked(hub, owner, spec)
    typer.echo(f"revoked {printable(name)}")


async def _is_unknown(hub: Kube, namespace: str, owner: str, spec: Json, keys: Iterable[ApiKey]) -> bool:
    """A key for an owner that is in use already must not change that owner's limits."""
    has_account = TENANT_PREFIX + owner in await read_secret(hub, namespace, NATS_TENANTS)
    return not (
        has_account or spec.keys() - {"owner", "revocations"} or any(key.owner == owner for key in keys)
    )


async def _revoke_tokens(hub: Kube, keys: Iterable[ApiKey]) -> dict[str, Json]:
    """Returns each owner's spec."""
    return {
        key.owner: await owner_objects.set_fields(hub, key.owner, owner_objects.revoking(key.namespace))
        for key in keys
    }
