"""`sandfleet tail`."""

import contextlib
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated

import typer
from pydantic import ValidationError

from sandfleet.bus import Delivery
from sandfleet.cli.common import Format, NatsUrl, Output, duration_option, printable, run
from sandfleet.client import observe
from sandfleet.client.connection import connect
from sandfleet.kube import HUB
from sandfleet.messages import subjects
from sandfleet.messages.requests import check_owner
from sandfleet.messages.streams import Event, ObjectMessage
from sandfleet.resources import conditions, names
from sandfleet.runtime.service import service_names

app = typer.Typer()


@dataclass(frozen=True)
class Filters:
    service: str | None = None
    namespace: str | None = None
    pool: str | None = None
    owner: str | None = None
    claim: str | None = None

    def admit(self, **found: str | None) -> bool:
        return all(getattr(self, field) in (None, value) for field, value in found.items())


@app.command()
def tail(
    since: Annotated[float | None, duration_option("Show what happened in this long, and exit.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="With --since, go on live.")] = False,
    service: Annotated[str | None, typer.Option(help="Only this service's events.")] = None,
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="Only this namespace.")] = None,
    pool: Annotated[str | None, typer.Option(help="Only this pool.")] = None,
    owner: Annotated[str | None, typer.Option(help="Only this owner.")] = None,
    claim: Annotated[str | None, typer.Option(help="Only this claim id.")] = None,
    objects: Annotated[bool, typer.Option("--objects", help="Show Kubernetes objects, not events.")] = False,
    cluster: Annotated[str, typer.Option(help="Whose objects to show.")] = HUB,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Follow what the services do, one line each. With -o json, each line is a JSON object."""
    if service is not None and (objects or service not in service_names()):
        problem = "objects have no service" if objects else f"must be one of {', '.join(service_names())}"
        raise typer.BadParameter(problem, param_hint="--service")
    filters = Filters(service, namespace, pool, owner, claim)
    run(print_stream(nats_url, filters, cluster if objects else None, since, follow or since is None, output))


async def print_stream(
    nats_url: str | None,
    filters: Filters,
    objects_of: str | None,
    since: float | None,
    follow: bool,
    output: Format,
) -> None:
    if filters.owner is not None:
        check_owner(filters.owner)
    if objects_of is None:
        stream, subject = (
            subjects.EVENTS_STREAM,
            f"{subjects.EVENTS}.{filters.owner or '*'}.{filters.service or '*'}.*",
        )
    else:
        stream, subject = (
            subjects.objects_stream(objects_of),
            f"{subjects.OBJECTS}.{subjects.token(objects_of)}.>",
        )
    render = event_line if objects_of is None else object_line
    start = None if since is None else max(time.time() - since, 0)
    bus = await connect(nats_url)
    try:
        async with contextlib.aclosing(
            observe.tail(bus, stream, subject, since=start, follow=follow)
        ) as messages:
            async for message in messages:
                try:
                    line = render(message, filters)
                except (ValidationError, LookupError, AttributeError, TypeError):
                    typer.echo(f"skipped an unreadable message on {printable(message.subject)}", err=True)
                    continue
                if line:
                    typer.echo(
                        b" ".join(message.body.splitlines()) if output is Format.JSON else printable(line)
                    )
    finally:
        await bus.close()


def event_line(message: Delivery, filters: Filters) -> str | None:
    event = Event.model_validate_json(message.body)
    data = event.data
    if not filters.admit(namespace=data.namespace, pool=data.pool, owner=data.owner, claim=data.claim):
        return None
    pool = f"{data.namespace}/{data.pool}" if data.pool else ""
    claim = "/".join(filter(None, (data.owner, data.claim)))
    about = " ".join(filter(None, (pool, claim)))
    what = f"{data.message} ({data.reason})" if data.reason and event.service == "claimer" else data.message
    return f"{_clock(event.time)}  {event.service:<12} {event.kind:<17} {f'{about}: ' if about else ''}{what}"


def object_line(message: Delivery, filters: Filters) -> str | None:
    change = ObjectMessage.model_validate_json(message.body)
    kind, meta = change.object["kind"], change.object["metadata"]
    labels, status = meta.get("labels", {}), change.object.get("status", {})
    pool = meta["name"] if kind == "SandboxSet" else labels.get(names.POOL_LABEL)
    owner, claim = labels.get(names.OWNER_LABEL), labels.get(names.CLAIM_LABEL)
    if not filters.admit(namespace=meta.get("namespace"), pool=pool, owner=owner, claim=claim):
        return None
    facts = (
        status.get("phase"),
        "availableReplicas" in status and f"{status['availableReplicas']} available",
        conditions.is_true(status, "Ready") and "ready",
        claim and f"claimed by {owner}/{claim}",
        "deletionTimestamp" in meta and "terminating",
        change.partial and "partial",
    )
    name = "/".join(filter(None, (meta.get("namespace"), meta["name"])))
    at = datetime.fromtimestamp(message.stored_at, UTC)
    summary = ", ".join(str(fact) for fact in facts if fact)
    return f"{_clock(at)}  {change.type:<6} {kind:<15} {name}  {summary}".rstrip()


def _clock(moment: datetime) -> str:
    return moment.astimezone().strftime("%H:%M:%S.%f")[:-3]
