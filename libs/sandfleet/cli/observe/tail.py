"""`sandfleet tail`."""

import contextlib
import re
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

import orjson
import typer
from pydantic import ValidationError

from sandfleet.bus import Bus, Delivery, Denied, NoResponders
from sandfleet.bus.streams import next_message, stream_info
from sandfleet.cli.shared.options import NatsUrl, Output, duration_option
from sandfleet.cli.shared.output import Format, printable
from sandfleet.cli.shared.running import run
from sandfleet.client import observe
from sandfleet.client.connection import connect, default_owner
from sandfleet.client.events import AsyncEvents
from sandfleet.client.link import Link
from sandfleet.kube import HUB, Json
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.event_types import Severity, is_at_least
from sandfleet.messages.requests import check_owner
from sandfleet.messages.streams import Event, ObjectMessage
from sandfleet.resources import conditions, names
from sandfleet.runtime.discovery import service_names

SYNCHRO = "cluster-synchro"
ALL_RESOURCES = "*.*.*"
_RESOURCE = re.compile(
    r"(?P<plural>[a-z0-9-]+)(\.(?P<version>v\d+((alpha|beta)\d+)?))?(\.(?P<group>[a-z0-9.-]+))?"
)

app = typer.Typer()


@dataclass(frozen=True)
class Filters:
    service: str | None = None
    namespace: str | None = None
    pool: str | None = None
    owner: str | None = None
    claim: str | None = None
    cluster: str | None = None
    sandbox: str | None = None
    severity: Severity = Severity.INFO
    audit: bool = False

    def admit(self, **found: str | None) -> bool:
        return all(getattr(self, field) in (None, value) for field, value in found.items())


@app.command()
def tail(
    since: Annotated[float | None, duration_option("Start this long ago, and exit at the end.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="With --since, keep following.")] = False,
    service: Annotated[str | None, typer.Option(help="Only this service's events.")] = None,
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="Only this namespace.")] = None,
    pool: Annotated[str | None, typer.Option(help="Only this pool.")] = None,
    owner: Annotated[str | None, typer.Option(help="Only this owner.")] = None,
    claim: Annotated[str | None, typer.Option(help="Only this claim id.")] = None,
    sandbox: Annotated[str | None, typer.Option(help="Only this sandbox's events.")] = None,
    severity: Annotated[
        Severity, typer.Option(help="Only events of at least this severity.")
    ] = Severity.INFO,
    audit: Annotated[bool, typer.Option("--audit", help="Show who did what, not the other events.")] = False,
    objects: Annotated[bool, typer.Option("--objects", help="Show Kubernetes objects, not events.")] = False,
    cluster: Annotated[str | None, typer.Option(help="Only this cluster.")] = None,
    resource: Annotated[
        str | None, typer.Option(help="With --objects, only these, such as pods or deployments.apps.")
    ] = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Follow what the services do, one line each. With -o json, each line is a JSON object."""
    if service is not None and (objects or service not in service_names()):
        problem = "objects have no service" if objects else f"must be one of {', '.join(service_names())}"
        raise typer.BadParameter(problem, param_hint="--service")
    if resource is not None and not objects:
        raise typer.BadParameter("goes with --objects", param_hint="--resource")
    for flag, is_given in (
        ("--sandbox", sandbox),
        ("--severity", severity != Severity.INFO),
        ("--audit", audit),
    ):
        if objects and is_given:
            raise typer.BadParameter("is for events, not for --objects", param_hint=flag)
    filters = Filters(service, namespace, pool, owner, claim, cluster, sandbox, severity, audit)
    resources = _resource_tokens(resource) if objects else None
    run(print_stream(nats_url, filters, resources, since, follow or since is None, output))


def _resource_tokens(resource: str | None) -> str:
    if resource is None:
        return ALL_RESOURCES
    if not (found := _RESOURCE.fullmatch(resource.lower())):
        raise typer.BadParameter(
            "must be a plural, such as pods or deployments.apps", param_hint="--resource"
        )
    parts = found.group("group", "version", "plural")
    return ".".join(subjects.token(part) if part else "*" for part in parts)


async def print_stream(
    nats_url: str | None,
    filters: Filters,
    resources: str | None,
    since: float | None,
    follow: bool,
    output: Format,
) -> None:
    """Prints the objects of `resources`, or without any, events."""
    if filters.owner is not None:
        check_owner(filters.owner)
    render = event_line if resources is None else object_line
    start = None if since is None else max(time.time() - since, 0)
    bus = await connect(nats_url)
    try:
        if resources is None:
            messages = await _events(bus, filters, start, follow)
        else:
            messages = await _objects(bus, filters.cluster, resources, start, follow)
        async with contextlib.aclosing(messages):
            async for message in messages:
                try:
                    line = render(message, filters, output)
                except (ValidationError, LookupError, AttributeError, TypeError):
                    typer.echo(f"skipped an unreadable message on {printable(message.subject)}", err=True)
                    continue
                if line:
                    typer.echo(line if output is Format.JSON else printable(line))
    finally:
        await bus.close()


async def _events(bus: Bus, filters: Filters, start: float | None, follow: bool) -> AsyncGenerator[Delivery]:
    try:
        with contextlib.suppress(NoResponders):
            await stream_info(bus, subjects.EVENTS_STREAM)
    except Denied:
        return _tenant_events(bus, filters, start, follow)
    if filters.cluster not in (None, HUB):
        known = {HUB, *await observe.watched_clusters(bus)}
        if filters.cluster not in known:
            _check_cluster(filters.cluster, known | await _clusters_in_events(bus))
    if filters.audit:
        subject = f"{subjects.AUDIT}.{filters.owner or '*'}.>"
        return observe.tail(bus, subjects.AUDIT_STREAM, subject, since=start, follow=follow)
    subject = f"{subjects.EVENTS}.{filters.owner or '*'}.{filters.service or '*'}.*"
    return observe.tail(bus, subjects.EVENTS_STREAM, subject, since=start, follow=follow)


async def _tenant_events(
    bus: Bus, filters: Filters, start: float | None, follow: bool
) -> AsyncGenerator[Delivery]:
    link = Link(None, filters.owner or default_owner(), bus)
    since = 0 if start is None else time.time() - start
    events = AsyncEvents(link).follow(stop_at_end=not follow, since_seconds=since, audit=filters.audit)
    async with contextlib.aclosing(events):
        async for event in events:
            yield Delivery(f"{subjects.EVENTS}.{link.owner}", event.encode(), {}, "", 0, 0, 0)


async def _clusters_in_events(bus: Bus) -> set[str]:
    """A cluster that was removed, or never reached, has no objects but has events."""
    clusters = set()
    subject = f"{subjects.EVENTS}.*.{SYNCHRO}.*"
    async for message in observe.tail(bus, subjects.EVENTS_STREAM, subject, since=0, follow=False):
        with contextlib.suppress(ValidationError):
            clusters.add(Event.model_validate_json(message.body).data.cluster or HUB)
    return clusters


async def _objects(
    bus: Bus, cluster: str | None, resources: str, start: float | None, follow: bool
) -> AsyncGenerator[Delivery]:
    clusters = await observe.watched_clusters(bus)
    if clusters and cluster is not None:
        _check_cluster(cluster, set(clusters))
        clusters = [cluster]
    if clusters and resources != ALL_RESOURCES and not await _holds_any(bus, clusters, resources):
        # No error, because the first such object may be what the caller waits for.
        typer.echo("no such objects so far: --resource takes the plural of a watched resource", err=True)
    return observe.tail_objects(bus, cluster, resources, since=start, follow=follow)


async def _holds_any(bus: Bus, clusters: list[str], resources: str) -> bool:
    for cluster in clusters:
        stream, subject = subjects.objects_stream(cluster), observe.objects_subject(cluster, resources)
        if await next_message(bus, stream, subject, after=0):
            return True
    return False


def _check_cluster(name: str | None, known: set[str]) -> None:
    if name not in known:
        message = f"unknown cluster {name!r}; the clusters are {', '.join(sorted(known))}"
        raise SandfleetError(Code.NOT_FOUND, message)


def event_line(message: Delivery, filters: Filters, output: Format = Format.TABLE) -> str | None:
    event = Event.model_validate_json(message.body)
    data = event.data
    found = data.model_dump(include={"cluster", "namespace", "pool", "owner", "claim", "sandbox"})
    if not (filters.admit(service=event.service, **found) and is_at_least(event.severity, filters.severity)):
        return None
    if output is Format.JSON:
        return orjson.dumps(orjson.loads(message.body) | {"severity": event.severity}).decode()
    cluster = data.cluster if data.cluster != HUB or event.service == SYNCHRO else None
    pool = f"{data.namespace}/{data.pool}" if data.pool else ""
    if data.object:
        kind, _, name = data.object.partition("/")
        pool = f"{kind} {'/'.join(filter(None, (data.namespace, name)))}"
    claim = "/".join(filter(None, (data.owner, data.claim)))
    about = " ".join(filter(None, (cluster, pool, claim)))
    what = f"{data.message} ({data.reason})" if data.reason and event.service == "claimer" else data.message
    text = f"{about}: {what}" if about else what
    if data.actor:  # These are kept for weeks, so they show the day.
        return f"{event.time.astimezone():%F %T}  {data.actor!s:<15} {event.kind:<19} {text}"
    mark = "" if event.severity == Severity.INFO else f"[{event.severity}] "
    return f"{_clock(event.time)}  {event.service:<15} {event.kind:<19} {mark}{text}"


def object_line(message: Delivery, filters: Filters, output: Format = Format.TABLE) -> str | None:
    change = ObjectMessage.model_validate_json(message.body)
    kind, meta = change.object["kind"], change.object["metadata"]
    labels = meta.get("labels") or {}
    pool = meta["name"] if kind == "SandboxSet" else labels.get(names.POOL_LABEL)
    owner, claim = labels.get(names.OWNER_LABEL), labels.get(names.CLAIM_LABEL)
    if not filters.admit(namespace=meta.get("namespace"), pool=pool, owner=owner, claim=claim):
        return None
    if output is Format.JSON:
        return b" ".join(message.body.splitlines()).decode()
    facts = (
        *_status_facts(change.object.get("status", {})),
        claim and f"claimed by {owner}/{claim}",
        "deletionTimestamp" in meta and "terminating",
        change.partial and "partial",
    )
    name = "/".join(filter(None, (meta.get("namespace"), meta["name"])))
    at = datetime.fromtimestamp(message.stored_at, UTC)
    summary = ", ".join(str(fact) for fact in facts if fact)
    return f"{_clock(at)}  {change.cluster:<10} {change.type:<6} {kind:<15} {name}  {summary}".rstrip()


def _status_facts(status: Json) -> tuple[object, ...]:
    try:
        return (
            status.get("phase"),
            "availableReplicas" in status and f"{status['availableReplicas']} available",
            conditions.is_true(status, "Ready") and "ready",
        )
    except (AttributeError, TypeError):  # A custom resource's status can have any shape.
        return ()


def _clock(moment: datetime) -> str:
    return moment.astimezone().strftime("%H:%M:%S.%f")[:-3]
