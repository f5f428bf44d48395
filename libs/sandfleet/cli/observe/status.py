"""`sandfleet status`."""

import time

import typer

from sandfleet.bus import Bus, NoResponders
from sandfleet.bus.streams import stream_info
from sandfleet.cli.shared.options import NatsUrl, Output
from sandfleet.cli.shared.output import Format, print_json, print_table, short_duration
from sandfleet.cli.shared.running import run
from sandfleet.client.connection import connect
from sandfleet.client.observe import service_statuses
from sandfleet.kube import Key
from sandfleet.messages import subjects
from sandfleet.messages.internal import CacheStatus, ServiceStatus
from sandfleet.runtime.discovery import service_names

# Without a store for snapshots, or with a simulated node, there are none. `doctor` knows what is deployed.
OPTIONAL = {"console", "connector-server", "kubelet-api", "snapshot-keeper", "template-builder", "webhook"}

app = typer.Typer()


@app.command()
def status(nats_url: NatsUrl = None, output: Output = Format.TABLE) -> None:
    """Show each service, how fresh its watches are, and what is queued. Fails if one is absent or unready."""
    replicas, claims = run(_gather(nats_url), output)
    absent = _absent(replicas)
    healthy = not absent and not any(replica.waiting_for for replica in replicas)
    if output is Format.JSON:
        services = [replica.plain() for replica in replicas]
        print_json({"healthy": healthy, "services": services, "absent": absent, "claimsInQueue": claims})
    else:
        _print_services(replicas, absent)
        _print_watches(replicas)
        typer.echo(f"\nClaims in the queue: {'unknown, there is no queue yet' if claims is None else claims}")
        _print_retries(replicas)
    raise typer.Exit(0 if healthy else 1)


def _absent(replicas: list[ServiceStatus]) -> list[str]:
    return sorted(set(service_names()) - OPTIONAL - {replica.service for replica in replicas})


async def _gather(nats_url: str | None) -> tuple[list[ServiceStatus], int | None]:
    bus = await connect(nats_url)
    try:
        return await service_statuses(bus, lambda found: bool(_absent(found))), await _claims_in_queue(bus)
    finally:
        await bus.close()


async def _claims_in_queue(bus: Bus) -> int | None:
    try:
        return (await stream_info(bus, subjects.CLAIMS_STREAM)).messages
    except NoResponders:
        return None


def _print_services(replicas: list[ServiceStatus], absent: list[str]) -> None:
    roles = {True: "leader", False: "standby", None: "active"}
    rows: list[tuple[object, ...]] = [
        ("SERVICE", "INSTANCE", "VERSION", "ROLE", "QUEUED", "RETRIES", "STATE")
    ]
    for r in replicas:
        state = f"waiting for {r.waiting_for[0]}" if r.waiting_for else "ready"
        role = f"{roles[r.leader]} of {r.shard}" if r.shard else roles[r.leader]
        rows.append((r.service, r.instance, r.version, role, r.queued, r.retry_backlog, state))
    print_table(rows + [(name, "-", "-", "-", "-", "-", "not answering") for name in absent])


def _print_watches(replicas: list[ServiceStatus]) -> None:
    """Each watch as the cache that is worst off sees it."""
    worst: dict[tuple[str, str], CacheStatus] = {}
    caches = [cache for replica in replicas for cache in replica.caches]
    for cache in sorted(caches, key=lambda cache: (not cache.fresh, cache.heartbeat_seconds_ago or 0)):
        worst[cache.cluster, cache.resource] = cache
    rows: list[tuple[object, ...]] = [("CLUSTER", "WATCH", "OBJECTS", "HEARTBEAT", "API HEARD", "STATE")]
    for place, cache in sorted(worst.items()):
        state = ("fresh" if cache.fresh else "stale") + (f": {cache.problem}" if cache.problem else "")
        rows.append(
            (*place, cache.objects, _ago(cache.heartbeat_seconds_ago), _ago(cache.heard_seconds_ago), state)
        )
    if worst:
        typer.echo()
        print_table(rows)


def _print_retries(replicas: list[ServiceStatus]) -> None:
    retries = {
        (f"{replica.service} {retry.controller or ''}".strip(), Key(*retry.key)): retry
        for replica in replicas
        for retry in replica.retries
    }
    rows = [
        (service, key, retry.attempts, f"in {short_duration(retry.due - time.time())}", retry.error)
        for (service, key), retry in retries.items()
    ]
    if rows:
        typer.echo()
        print_table([("SERVICE", "RETRYING", "ATTEMPTS", "NEXT", "ERROR"), *rows])


def _ago(seconds: float | None) -> str:
    return "never" if seconds is None else f"{short_duration(seconds)} ago"
