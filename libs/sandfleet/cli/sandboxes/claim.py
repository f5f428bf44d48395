"""`sandfleet claim`, of one sandbox or of a batch."""

import asyncio
import os
import sys
from collections import Counter
from typing import Annotated

import orjson
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sandfleet.cli.shared.display import show_sandbox
from sandfleet.cli.shared.options import NatsUrl, Output, Owner, duration_option, variables
from sandfleet.cli.shared.output import Format, fail, print_json, printable
from sandfleet.cli.shared.running import with_client
from sandfleet.client import (
    AsyncBatch,
    AsyncClient,
    AsyncSandbox,
    BatchResult,
    SetupFailed,
)
from sandfleet.client.claiming import ClaimOptions
from sandfleet.messages.replies import ClaimResult

QUIET_SECONDS = 1

app = typer.Typer()


@app.command()
def claim(
    pool: Annotated[str, typer.Argument(help="The name of a SandboxSet.")],
    claim_id: Annotated[str | None, typer.Option("--id", help="Makes the claim safe to repeat.")] = None,
    count: Annotated[int | None, typer.Option(help="Claim this many as a batch, a line for each.")] = None,
    batch: Annotated[str | None, typer.Option(help="Its batch. With --count, safe to repeat.")] = None,
    namespace: Annotated[str | None, typer.Option("--namespace", "-n", help="The pool's namespace.")] = None,
    timeout: Annotated[float | None, duration_option("How long to wait. By default 60s.")] = None,
    lifetime: Annotated[float | None, duration_option("When to delete the sandbox. By default 1h.")] = None,
    pause_on_expiry: Annotated[bool | None, typer.Option(help="Pause it then, in place of deleting.")] = None,
    accept_data_loss: Annotated[bool | None, typer.Option(help="Allow that without volumes.")] = None,
    wait: Annotated[bool | None, typer.Option(help="Wait if the pool is empty, as by default.")] = None,
    create_on_no_stock: Annotated[bool | None, typer.Option(help="Start one if the pool is empty.")] = None,
    speculate: Annotated[bool | None, typer.Option(help="Take a starting one if the pool is empty.")] = None,
    image: Annotated[str | None, typer.Option(help="Change the first container's image in place.")] = None,
    wait_ready_timeout: Annotated[
        float | None, duration_option("How long one may take to get ready.")
    ] = None,
    reserve_failed_sandbox: Annotated[bool | None, typer.Option(help="Keep one that fails to.")] = None,
    label: Annotated[list[str] | None, typer.Option("--label", "-l", metavar="KEY=VALUE")] = None,
    annotation: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE")] = None,
    env: Annotated[
        list[str] | None, typer.Option("--env", "-e", metavar="NAME[=VALUE]", help="For all its commands.")
    ] = None,
    volume: Annotated[
        list[str] | None, typer.Option(metavar="NAME:PATH[:ro]", help="A PersistentVolume to mount.")
    ] = None,
    previews: Annotated[
        str | None,
        typer.Option(metavar="public|private", help="Open its ports to all, or to a second token."),
    ] = None,
    skip_init_runtime: Annotated[bool | None, typer.Option(help="Leave its agent unusable.")] = None,
    cluster: Annotated[
        list[str] | None, typer.Option(help="Only these clusters; repeat it, or use commas.")
    ] = None,
    cluster_selector: Annotated[str | None, typer.Option(help="Only clusters with these labels.")] = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Take a warm sandbox from a pool. The pool may set other defaults for the options."""
    options = ClaimOptions(
        id=claim_id,
        batch=batch,
        namespace=namespace,
        timeout_seconds=timeout,
        lifetime_seconds=lifetime,
        pause_on_expiry=pause_on_expiry,
        accept_data_loss=accept_data_loss,
        wait=wait,
        create_on_no_stock=create_on_no_stock,
        speculate=speculate,
        image=image,
        wait_ready_timeout_seconds=wait_ready_timeout,
        reserve_failed_sandbox=reserve_failed_sandbox,
        labels=_pairs("--label", label),
        annotations=_pairs("--annotation", annotation),
        env_vars=variables(env),
        dynamic_volumes_mount=[_mount(text) for text in volume] if volume else None,
        previews=previews,
        skip_init_runtime=skip_init_runtime,
        clusters=[name.strip() for text in cluster for name in text.split(",")] if cluster else None,
        cluster_selector=cluster_selector,
    )
    if count is not None:
        if claim_id and batch:
            raise typer.BadParameter("with --count it is another way to give --batch", param_hint="--id")
        options |= {"id": None, "batch": batch or claim_id}
        problem = with_client(
            lambda client: _follow(client.claim_batch(pool, count, **options), output),
            nats_url,
            owner,
            output,
        )
        if problem:
            fail(problem)
        return
    sandbox = with_client(lambda client: _claim_one(client, pool, options), nats_url, owner, output)
    if output is Format.JSON:
        print_json(_as_sent(BatchResult(sandbox.claim, sandbox)).plain())
    else:
        show_sandbox(sandbox, output, ("took", f"{sandbox.metrics.total_seconds * 1000:.1f} ms"))


async def _claim_one(client: AsyncClient, pool: str, options: ClaimOptions) -> AsyncSandbox:
    notice = "Waiting for a sandbox. Ctrl-C cancels the claim."
    if claim_id := options.get("id"):
        notice += f" To see why it waits: sandfleet explain {claim_id}"
    timer = asyncio.get_running_loop().call_later(QUIET_SECONDS, lambda: typer.echo(notice, err=True))
    try:
        sandbox = await client.claim(pool, **options)
    finally:
        timer.cancel()
    sandbox.check_unspent("id")
    return sandbox


async def _follow(batch: AsyncBatch[AsyncSandbox], output: Format) -> str | None:
    """Returns what went wrong, if anything. A failure keeps what was claimed."""
    try:
        results = await _show_results(batch, output)
    except asyncio.CancelledError:
        if batch.earlier:  # Closing the client cancels the claims that still wait.
            typer.echo(f"Batch {batch.name} had sandboxes before, so none is released.", err=True)
        elif batch.earlier is not None:
            typer.echo(f"Releasing batch {batch.name}.", err=True)
            await batch.release()
        raise
    errors = [result.error for result in results if result.error]
    holds_any = len(errors) < batch.count or any(isinstance(e, SetupFailed) and e.sandbox for e in errors)
    hint = f" To release them: sandfleet release --batch {batch.name}" if holds_any else ""
    typer.echo(f"Claimed {batch.count - len(errors)} of {batch.count} as batch {batch.name}.{hint}", err=True)
    examples = {error.code: error for error in reversed(errors)}
    counts = Counter(error.code for error in errors).most_common()
    return "; ".join(f"{times} x {examples[code]}" for code, times in counts) or None


async def _show_results(batch: AsyncBatch[AsyncSandbox], output: Format) -> list[BatchResult[AsyncSandbox]]:
    results, failed, console = [], 0, Console(stderr=True)
    columns = (
        TextColumn(batch.name),
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn("{task.description}"),
        TimeElapsedColumn(),
    )
    # Results pass above the bar only if they share its terminal.
    shares_terminal = console.is_terminal and Console().is_terminal
    with Progress(*columns, console=console, disable=not console.is_terminal, redirect_stdout=False) as bar:
        task = bar.add_task("", total=batch.count)
        async for result in batch:
            results.append(result)
            failed += result.error is not None
            bar.update(task, advance=1, description=f"{failed} failed" if failed else "")
            if shares_terminal:
                console.out(_line(result, output), highlight=False)
            else:
                _echo_if_read(_line(result, output))
    return results


def _echo_if_read(line: str) -> None:
    """A reader such as `head` may leave early. The batch is still wanted whole."""
    try:
        typer.echo(line)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _line(result: BatchResult[AsyncSandbox], output: Format) -> str:
    if output is Format.JSON:
        return orjson.dumps(_as_sent(result).plain()).decode()
    if result.sandbox:
        return f"{result.claim}  claimed  {result.sandbox.id}"
    return printable(f"{result.claim}  failed   {result.error and result.error.code}")


def _as_sent(result: BatchResult[AsyncSandbox]) -> ClaimResult:
    if result.sandbox:
        return ClaimResult(
            id=result.claim, status="claimed", sandbox=result.sandbox, metrics=result.sandbox.metrics
        )
    kept = result.error.sandbox if isinstance(result.error, SetupFailed) else None
    return ClaimResult(
        id=result.claim, status="failed", error=result.error and result.error.info, sandbox=kept
    )


def _mount(text: str) -> dict[str, object]:
    name, colon, path = text.partition(":")
    if not colon:
        raise typer.BadParameter(f"{text!r} must be NAME:PATH or NAME:PATH:ro", param_hint="--volume")
    return {"pvName": name, "mountPath": path.removesuffix(":ro"), "readOnly": path.endswith(":ro")}


def _pairs(option: str, texts: list[str] | None) -> dict[str, str] | None:
    if not texts:
        return None
    # A label's value cannot hold a comma, so a=b,c=d can only mean two, as it does for kubectl.
    entries = [entry.strip() for text in texts for entry in text.split(",")] if option == "--label" else texts
    for entry in entries:
        if "=" not in entry:
            raise typer.BadParameter(f"{entry!r} must be KEY=VALUE", param_hint=option)
    return {key: value for key, _, value in (entry.partition("=") for entry in entries)}
