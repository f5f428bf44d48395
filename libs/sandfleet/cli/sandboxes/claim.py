"""`sandfleet claim`, of one sandbox or of a batch."""

import asyncio
import os
import sys
from collections import Counter
from typing import Annotated, Unpack

import orjson
import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.display import show_sandbox
from sandfleet.cli.shared.options import Output
from sandfleet.cli.shared.output import Format, fail, print_json, printable
from sandfleet.client import AsyncBatch, AsyncClient, AsyncSandbox, BatchResult, SetupFailed
from sandfleet.client.options import ClaimOptions
from sandfleet.messages.replies import ClaimResult

QUIET_SECONDS = 1

app = typer.Typer()


@app.command()
@client_command
async def claim(
    client: AsyncClient,
    pool: Annotated[
        str | None,
        typer.Argument(metavar="[POOL]", help="The name of a SandboxSet. By default the snapshot's."),
    ] = None,
    count: Annotated[int | None, typer.Option(help="Claim this many sandboxes as a batch.")] = None,
    output: Output = Format.TABLE,
    **options: Unpack[ClaimOptions],
) -> None:
    """Take a warm sandbox from a pool. The pool may set other defaults for the options."""
    if pool is None and options["snapshot"] is None and options["template"] is None:
        raise typer.BadParameter("give a pool, or --snapshot or --template", param_hint="POOL")
    if count is not None:
        if options["id"] and options["batch"]:
            raise typer.BadParameter("with --count it is another way to give --batch", param_hint="--id")
        options |= {"id": None, "batch": options["batch"] or options["id"]}
        if problem := await _follow(client.claim_batch(pool, count, **options), output):
            fail(problem)
        return
    sandbox = await _claim_one(client, pool, options)
    if output is Format.JSON:
        print_json(as_sent(BatchResult(sandbox.claim, sandbox)).plain())
    else:
        show_sandbox(sandbox, output, ("took", f"{sandbox.metrics.total_seconds * 1000:.1f} ms"))


async def _claim_one(client: AsyncClient, pool: str | None, options: ClaimOptions) -> AsyncSandbox:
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
                console.out(result_line(result, output), highlight=False)
            else:
                _echo_if_read(result_line(result, output))
    return results


def _echo_if_read(line: str) -> None:
    """A reader such as `head` may leave early. The batch is still wanted whole."""
    try:
        typer.echo(line)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def result_line(result: BatchResult[AsyncSandbox], output: Format) -> str:
    if output is Format.JSON:
        return orjson.dumps(as_sent(result).plain()).decode()
    if result.sandbox:
        return f"{result.claim}  claimed  {result.sandbox.id}"
    return printable(f"{result.claim}  failed   {result.error and result.error.code}")


def as_sent(result: BatchResult[AsyncSandbox]) -> ClaimResult:
    if result.sandbox:
        return ClaimResult(
            id=result.claim, status="claimed", sandbox=result.sandbox, metrics=result.sandbox.metrics
        )
    kept = result.error.sandbox if isinstance(result.error, SetupFailed) else None
    return ClaimResult(
        id=result.claim, status="failed", error=result.error and result.error.info, sandbox=kept
    )
