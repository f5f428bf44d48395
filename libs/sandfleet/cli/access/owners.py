"""`sandfleet owners`: tenants, each with a NATS account of its own."""

import asyncio
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from sandfleet.bus import Bus, BusError
from sandfleet.bus.connection import configured_url, redacted
from sandfleet.cli.access import owner_objects, tenant_store
from sandfleet.cli.access.nats_env import bundled_ca, exports
from sandfleet.cli.shared.hub import SystemNamespace, hub_command
from sandfleet.cli.shared.options import NatsUrl, Output, duration_option
from sandfleet.cli.shared.output import Format, print_json, print_table, short_duration
from sandfleet.client.connection import connect
from sandfleet.kube import Json, Kube
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import check_owner
from sandfleet.messages.templates import MAX_CPU_COUNT, MAX_MEMORY_MB, MIN_MEMORY_MB
from sandfleet.resources.keys.api_keys import read_keys, remove_keys
from sandfleet.resources.keys.generated import NATS_TENANTS, TENANTS_FILE, Values, new_password
from sandfleet.resources.names import SYSTEM_NAMESPACE
from sandfleet.runtime.nats_accounts import TENANT_PREFIX

ACCEPT_SECONDS = 120
SERVE_SECONDS = 10
RETRY_SECONDS = 0.2

app = typer.Typer(help="Give tenants NATS accounts of their own.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="OWNER", help="The owner's name.")]
TenantsFile = Annotated[
    Path | None,
    typer.Option(
        envvar="SANDFLEET_TENANTS_FILE", help="The file that a NATS server on this machine includes."
    ),
]
PidFile = Annotated[
    Path | None,
    typer.Option(envvar="SANDFLEET_NATS_PID_FILE", help="That server's PID file, to make it reload."),
]


@app.command()
@hub_command
async def add(
    hub: Kube,
    owner: Name,
    namespaces: Annotated[
        str | None,
        typer.Option(help="The namespaces whose pools the owner may use, comma-separated. By default none."),
    ] = None,
    max_sandboxes: Annotated[int | None, typer.Option(min=0, help="The owner's limit on sandboxes.")] = None,
    max_lifetime: Annotated[float | None, duration_option("How long the owner may keep a sandbox.")] = None,
    max_snapshots: Annotated[int | None, typer.Option(min=0, help="The owner's limit on snapshots.")] = None,
    max_snapshot_bytes: Annotated[
        int | None, typer.Option(min=0, help="The limit on their size in all.")
    ] = None,
    max_warm_sandboxes: Annotated[
        int | None, typer.Option(min=0, help="The limit on the warm sandboxes of the owner's templates.")
    ] = None,
    allowed_images: Annotated[
        str | None,
        typer.Option(
            help="The repositories that it may build from, comma-separated, such as ghcr.io/acme/**."
        ),
    ] = None,
    max_cpu_count: Annotated[
        int | None, typer.Option(min=1, max=MAX_CPU_COUNT, help="The most CPUs of a template.")
    ] = None,
    max_memory_mb: Annotated[
        int | None,
        typer.Option(min=MIN_MEMORY_MB, max=MAX_MEMORY_MB, help="A template's most memory, in MiB."),
    ] = None,
    disk_mb: Annotated[
        int | None, typer.Option(min=1024, help="How much a template's sandbox may write, in MiB.")
    ] = None,
    runtime_class: Annotated[
        str | None, typer.Option(help="The RuntimeClass of its templates. Empty for the cluster's default.")
    ] = None,
    max_templates: Annotated[
        int | None, typer.Option(min=0, help="The owner's limit on templates. 0 forbids builds.")
    ] = None,
    max_template_bytes: Annotated[
        int | None, typer.Option(min=0, help="The limit on the size of their built and cached steps.")
    ] = None,
    max_builds: Annotated[
        int | None, typer.Option(min=0, help="How many of its templates may have unfinished builds.")
    ] = None,
    rotate: Annotated[
        bool, typer.Option("--rotate", help="Replace its password, and its sandboxes' tokens.")
    ] = False,
    keep_tokens: Annotated[
        bool, typer.Option("--keep-tokens", help="With --rotate, replace the password alone.")
    ] = False,
    nats_url: NatsUrl = None,
    tenants_file: TenantsFile = None,
    nats_pid_file: PidFile = None,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
    output: Output = Format.TABLE,
) -> None:
    """Make an owner a tenant, and print the variables with which it connects. A repeat prints them again."""
    if keep_tokens and not rotate:
        raise typer.BadParameter("it needs --rotate", param_hint="--keep-tokens")
    templates = {
        "allowedImages": _entries(allowed_images),
        "maxCpuCount": max_cpu_count,
        "maxMemoryMB": max_memory_mb,
        "diskMB": disk_mb,
        "runtimeClassName": runtime_class,
        "maxTemplates": max_templates,
        "maxBytes": max_template_bytes,
        "maxBuilds": max_builds,
    }
    limits = {
        "namespaces": _entries(namespaces),
        "maxWarmSandboxes": max_warm_sandboxes,
        "templates": {field: value for field, value in templates.items() if value is not None} or None,
        "maxSandboxes": max_sandboxes,
        "maxSnapshots": max_snapshots,
        "maxSnapshotBytes": max_snapshot_bytes,
        "maxLifetimeSeconds": None if max_lifetime is None else round(max_lifetime),
    }

    def with_owner(passwords: Values) -> Values:
        return passwords if owner in passwords and not rotate else passwords | {owner: new_password()}

    check_owner(owner)
    fields = {field: value for field, value in limits.items() if value is not None}
    if owner not in await tenant_store.read_tenants(hub, system_namespace):
        fields = await _least_for_a_new_tenant(hub, system_namespace, owner) | fields
    elif (await owner_objects.read_spec(hub, owner)).get("revoked"):
        fields["revoked"] = False
    # The limits first, so that it can never claim without them.
    if fields and (await owner_objects.set_fields(hub, owner, fields)).get("namespaces") == []:
        typer.echo(f"{owner} may use no pool yet: run this again with --namespaces.", err=True)
    password = (await tenant_store.change_tenants(hub, system_namespace, with_owner))[owner]
    url = _with_user(configured_url(nats_url), TENANT_PREFIX + owner, password)
    will_reload = await _tell_nats(hub, system_namespace, tenants_file, nats_pid_file)
    if will_reload and (bus := await _connect_once_accepted(url)):
        try:
            # NATS serves a new account's requests only from the second reload on.
            await _tell_nats(hub, system_namespace, tenants_file, nats_pid_file)
            await _wait_until_served(bus, owner)
        finally:
            await bus.close()
    if rotate and not keep_tokens:  # Last, or the old password could fetch the new tokens.
        spec = await owner_objects.set_fields(hub, owner, owner_objects.revoking())
        await owner_objects.wait_until_revoked(hub, owner, spec)
    ca = await bundled_ca(hub, system_namespace)
    if output is Format.JSON:
        print_json({"owner": owner, "natsUrl": url} | ({"natsCa": ca} if ca else {}))
        return
    typer.echo(exports(url, ca, SANDFLEET_OWNER=owner))


@app.command("list")
@hub_command
async def list_owners(
    hub: Kube, system_namespace: SystemNamespace = SYSTEM_NAMESPACE, output: Output = Format.TABLE
) -> None:
    """Show each owner that has an account or limits."""
    tenants = await tenant_store.read_tenants(hub, system_namespace)
    objects = await owner_objects.read_all(hub)
    owners = [
        objects.get(owner, {}).get("spec", {}) | {"owner": owner, "account": owner in tenants}
        for owner in sorted(tenants.keys() | objects.keys())
    ]
    if output is Format.JSON:
        print_json({"owners": owners})
        return
    rows = [
        (
            each["owner"],
            "revoked" if each.get("revoked") else "own" if each["account"] else "shared",
            ",".join(each.get("namespaces", ["(default)"])) or "(none)",
            _max_sandboxes(each),
            short_duration(each["maxLifetimeSeconds"]) if "maxLifetimeSeconds" in each else "(default)",
        )
        for each in owners
    ]
    print_table([("OWNER", "ACCOUNT", "NAMESPACES", "MAX SANDBOXES", "MAX LIFETIME"), *rows])


@app.command()
@hub_command
async def remove(
    hub: Kube,
    owner: Name,
    tenants_file: TenantsFile = None,
    nats_pid_file: PidFile = None,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
) -> None:
    """Close a tenant's account, revoke its E2B keys and tokens, and delete its secrets. Sandboxes stay."""
    keys = [each for each, key in (await read_keys(hub, system_namespace)).items() if key.owner == owner]
    if owner not in await tenant_store.read_tenants(hub, system_namespace):
        # An earlier try may have failed to.
        await _tell_nats(hub, system_namespace, tenants_file, nats_pid_file)
        if not keys:
            raise SandfleetError(Code.NOT_FOUND, f"there is no tenant {owner!r}")
    # The account last, so that a repeat finishes what was interrupted.
    spec = await owner_objects.set_fields(hub, owner, {"revoked": True} | owner_objects.revoking())
    if await owner_objects.delete_secrets(hub, owner):
        typer.echo(f"deleted the secrets of {owner}", err=True)
    if keys:
        await remove_keys(hub, system_namespace, keys)
    await tenant_store.change_tenants(
        hub, system_namespace, lambda all_: {name: p for name, p in all_.items() if name != owner}
    )
    await _tell_nats(hub, system_namespace, tenants_file, nats_pid_file)
    await owner_objects.wait_until_revoked(hub, owner, spec)

    typer.echo(f"closed the account of {owner}, and revoked {len(keys)} keys and its sandboxes' tokens")
    hint = f"Its sandboxes stay until they expire: see `sandfleet admin list --owner {owner}`."
    typer.echo(hint, err=True)


async def _least_for_a_new_tenant(hub: Kube, namespace: str, owner: str) -> Json:
    """For the fields that its SandboxOwner lacks, which would follow a default policy that may be open."""
    of_keys = {key.namespace for key in (await read_keys(hub, namespace)).values() if key.owner == owner}
    least = {"namespaces": sorted(of_keys), "fallbackMaxSandboxes": owner_objects.FALLBACK_MAX_SANDBOXES}
    present = await owner_objects.read_spec(hub, owner)
    readmitted = {"revoked": False} if present.get("revoked") else {}
    return {field: value for field, value in least.items() if field not in present} | readmitted


def _entries(text: str | None) -> list[str] | None:
    return None if text is None else [entry.strip() for entry in text.split(",") if entry.strip()]


def _max_sandboxes(spec: Json) -> object:
    fallback = f"(default, else {spec['fallbackMaxSandboxes']})" if "fallbackMaxSandboxes" in spec else None
    return spec.get("maxSandboxes", fallback or "(default)")


async def _tell_nats(hub: Kube, namespace: str, file: Path | None, pid_file: Path | None) -> bool:
    """Whether the server will take the change up by itself."""
    if file:
        await tenant_store.write_for_server(hub, namespace, file, pid_file)
    if (file and pid_file) or await tenant_store.refresh_bundled_server(hub, namespace, str(time.time())):
        return True
    source = file or f"{TENANTS_FILE} of the Secret {namespace}/{NATS_TENANTS}"
    typer.echo(f"This takes effect when your NATS servers have reloaded {source} twice.", err=True)
    return False


async def _connect_once_accepted(url: str) -> Bus | None:
    deadline = time.monotonic() + ACCEPT_SECONDS
    while True:
        try:
            return await connect(url)
        except SandfleetError as error:
            if error.code != Code.FORBIDDEN:
                typer.echo(f"The account is stored, but was not tried: {error.message}", err=True)
                return None
            if time.monotonic() > deadline:
                message = (
                    f"the account is stored, but NATS still refuses it after {ACCEPT_SECONDS} s: see its log"
                )
                raise SandfleetError(Code.UNAVAILABLE, message) from None
        await asyncio.sleep(RETRY_SECONDS)


async def _wait_until_served(bus: Bus, owner: str) -> None:
    deadline = time.monotonic() + SERVE_SECONDS
    while time.monotonic() < deadline:
        with suppress(BusError):
            await bus.request(f"{subjects.API}.list.{owner}", b"{}")
            return
        await asyncio.sleep(RETRY_SECONDS)
    typer.echo("NATS accepts the account, but no claimer has answered it yet.", err=True)


def _with_user(url: str, user: str, password: str) -> str:
    servers = (server.strip().rpartition("://") for server in redacted(url).split(",") if server.strip())
    return ",".join(f"{scheme or 'nats'}://{user}:{password}@{address}" for scheme, _, address in servers)
