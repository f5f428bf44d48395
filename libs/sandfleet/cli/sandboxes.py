"""claim, get, list, release and pools."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Annotated

import typer

from sandfleet.cli.common import (
    Format,
    NatsUrl,
    Output,
    Owner,
    T,
    duration_option,
    print_json,
    print_table,
    run,
    short_duration,
)
from sandfleet.client import AsyncClient, AsyncSandbox, Code, PoolInfo, SandboxInfo, SandfleetError, State
from sandfleet.client.claiming import ClaimOptions
from sandfleet.messages.replies import ClaimResult

QUIET_SECONDS = 1

app = typer.Typer()

SandboxId = Annotated[str | None, typer.Argument(metavar="[SANDBOX]", help="A sandbox's id.")]
ClaimId = Annotated[str | None, typer.Option("--claim", help="A claim's id, in place of SANDBOX.")]
Selector = Annotated[str | None, typer.Option("--selector", "-l", help="Labels to match, as for kubectl.")]


@app.command()
def claim(
    pool: Annotated[str, typer.Argument(help="The name of a SandboxSet.")],
    claim_id: Annotated[str | None, typer.Option("--id", help="Makes the claim safe to repeat.")] = None,
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="The pool's namespace.")] = None,
    timeout: Annotated[float | None, duration_option("How long to wait. By default 60s.")] = None,
    lifetime: Annotated[float | None, duration_option("When to delete the sandbox. By default 1h.")] = None,
    wait: Annotated[bool, typer.Option(help="Wait if the pool is empty.")] = True,
    create_on_no_stock: Annotated[
        bool, typer.Option("--create-on-no-stock", help="Start a new sandbox if the pool is empty.")
    ] = False,
    label: Annotated[list[str] | None, typer.Option("--label", "-l", metavar="KEY=VALUE")] = None,
    annotation: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE")] = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Take a warm sandbox from a pool."""
    options = ClaimOptions(
        id=claim_id,
        namespace=namespace,
        timeout_seconds=timeout,
        lifetime_seconds=lifetime,
        wait=wait,
        create_on_no_stock=create_on_no_stock,
        labels=_pairs("--label", label),
        annotations=_pairs("--annotation", annotation),
    )

    async def claim_and_say_if_slow(client: AsyncClient) -> AsyncSandbox:
        notice = "Waiting for a sandbox. Ctrl-C cancels the claim."
        timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, lambda: typer.echo(notice, err=True))
        try:
            sandbox = await client.claim(pool, **options)
        finally:
            timer.cancel()
        if sandbox.state == State.ENDED:
            message = (
                f"claim {sandbox.claim} was served before, and its sandbox is {_state(sandbox)}; use a new id"
            )
            raise SandfleetError(Code.WRONG_STATE, message)
        return sandbox

    sandbox = _with_client(claim_and_say_if_slow, nats_url, owner, output)
    if output is Format.JSON:
        print_json(
            ClaimResult(id=sandbox.claim, status="claimed", sandbox=sandbox, metrics=sandbox.metrics).plain()
        )
    else:
        _print_sandbox(sandbox, ("took", f"{sandbox.metrics.total_seconds * 1000:.1f} ms"))


@app.command()
def get(
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Show one of your sandboxes."""
    found = _with_client(lambda client: client.get(sandbox, claim=claim), nats_url, owner, output)
    if output is Format.JSON:
        print_json({"sandbox": found.plain()})
    else:
        _print_sandbox(found)


@app.command("list")
def list_sandboxes(
    selector: Selector = None, owner: Owner = None, nats_url: NatsUrl = None, output: Output = Format.TABLE
) -> None:
    """List your sandboxes."""
    sandboxes = _with_client(lambda client: client.list(selector or ""), nats_url, owner, output)
    if output is Format.JSON:
        print_json({"sandboxes": [sandbox.plain() for sandbox in sandboxes]})
        return
    rows = [
        (s.id, s.claim, s.namespace, s.pool, _state(s), _time_left(s), _joined(s.labels))
        for s in sorted(sandboxes, key=lambda sandbox: (str(sandbox.claimed_at), sandbox.claim))
    ]
    print_table([("ID", "CLAIM", "NAMESPACE", "POOL", "STATE", "EXPIRES", "LABELS"), *rows])


@app.command()
def release(
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    selector: Selector = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Delete your sandboxes, or cancel a claim that waits."""
    reply = _with_client(
        lambda client: client.release(sandbox, claim=claim, selector=selector), nats_url, owner, output
    )
    if output is Format.JSON:
        print_json(reply.plain())
        return
    lines = [f"released {id_}" for id_ in reply.released] + [f"cancelled {id_}" for id_ in reply.cancelled]
    typer.echo("\n".join(lines) or "nothing left to release")


@app.command()
def pools(
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="By default all.")] = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Show each pool's stock, and why it is short."""
    found = _with_client(lambda client: client.pools(namespace), nats_url, owner, output)
    if output is Format.JSON:
        print_json({"pools": [pool.plain() for pool in found]})
    else:
        print_pools(found)


def print_pools(found: list[PoolInfo]) -> None:
    heading = ("NAMESPACE", "POOL", "DESIRED", "AVAILABLE", "STARTING", "CLAIMED", "WAITING", "PROBLEM")
    rows = [
        (p.namespace, p.name, p.desired, p.available, p.starting, p.claimed, p.waiting, p.problem)
        for p in found
    ]
    print_table([heading, *rows])


def _with_client(
    work: Callable[[AsyncClient], Awaitable[T]], nats_url: str | None, owner: str | None, output: Format
) -> T:
    async def connected() -> T:
        client = AsyncClient(nats_url, owner=owner)
        try:
            return await work(client)
        finally:
            await client.close()

    return run(connected(), output)


def _pairs(option: str, texts: list[str] | None) -> dict[str, str] | None:
    if not texts:
        return None
    # A label's value cannot hold a comma, so a=b,c=d can only mean two, as it does for kubectl.
    entries = [entry.strip() for text in texts for entry in text.split(",")] if option == "--label" else texts
    for entry in entries:
        if "=" not in entry:
            raise typer.BadParameter(f"{entry!r} must be KEY=VALUE", param_hint=option)
    return {key: value for key, _, value in (entry.partition("=") for entry in entries)}


def _print_sandbox(sandbox: SandboxInfo, *more: tuple[str, str]) -> None:
    rows = [
        ("id", sandbox.id),
        ("claim", sandbox.claim),
        ("state", _state(sandbox)),
        ("pool", sandbox.pool),
        ("object", f"{sandbox.cluster}/{sandbox.namespace}/{sandbox.name}"),
        ("ip", sandbox.ip),
        ("expires", _time_left(sandbox)),
        ("ended", sandbox.ended_at and f"{sandbox.ended_at.astimezone():%Y-%m-%d %H:%M:%S %Z}"),
        ("labels", _joined(sandbox.labels)),
        ("url", sandbox.url),
        ("token", sandbox.token),
        *more,
    ]
    print_table(row for row in rows if row[1])


def _state(sandbox: SandboxInfo) -> str:
    return f"{sandbox.state} ({sandbox.reason})" if sandbox.reason else sandbox.state


def _time_left(sandbox: SandboxInfo) -> str:
    if sandbox.expires_at is None or sandbox.reason:
        return ""
    return f"in {short_duration(sandbox.expires_at.timestamp() - time.time())}"


def _joined(labels: dict[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in sorted(labels.items()))
