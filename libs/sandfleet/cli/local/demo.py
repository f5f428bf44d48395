"""`sandfleet demo`: the main job, on a stack of its own."""

import asyncio
import contextlib
import os
import shutil
import tempfile
import time
from typing import TYPE_CHECKING, Annotated

import aiohttp
import typer

from sandfleet.cli.local.fleet_demo import MEMBERS, show_fleet
from sandfleet.cli.observe.tail import Filters, print_stream
from sandfleet.cli.shared.display import heading, print_pools
from sandfleet.cli.shared.output import Format, fail
from sandfleet.client import AsyncClient, Code, SandfleetError
from sandfleet.client.connection import connect
from sandfleet.client.observe import tail
from sandfleet.kube import Kube, KubeError
from sandfleet.messages import subjects
from sandfleet.resources.names import SANDBOX_SETS

if TYPE_CHECKING:
    from sandfleet.devstack import Stack

FILL_SECONDS = 90
POLL_SECONDS = 0.05
PORT = 8000
COMMANDS = (
    'echo "$GREETING from $HOSTNAME at $POD_IP" | tee index.html',
    f'python3 -m http.server {PORT} --bind "$POD_IP" >/dev/null 2>&1 &',
    f'until (: <"/dev/tcp/$POD_IP/{PORT}") 2>/dev/null; do sleep 0.1; done',
)

app = typer.Typer()


@app.command()
def demo(
    fleet: Annotated[
        bool, typer.Option("--fleet", help="Show one pool over three clusters instead.")
    ] = False,
) -> None:
    """Start a local stack, claim a sandbox, run a command in it, reach it, release it, and stop."""
    from sandfleet.devstack import Stack, StackError, StackOptions

    directory, keep_logs = tempfile.mkdtemp(prefix="sandfleet-demo-"), False
    try:
        stack = Stack(directory)
        heading("Starting Kubernetes, NATS and the services on loopback ports")
        stack.up(StackOptions(members=MEMBERS if fleet else 0, owner_pid=os.getpid()), progress=typer.echo)
        try:
            asyncio.run(show_fleet(stack) if fleet else _show(stack))
        finally:
            stack.down()
    except (StackError, SandfleetError, KubeError, aiohttp.ClientError) as error:
        keep_logs = True
        typer.echo(error, err=True)
        fail(f"the demo failed; its logs are in {directory}")
    finally:
        if not keep_logs:
            shutil.rmtree(directory, ignore_errors=True)
    typer.echo("\nThe stack is stopped. For one that stays up: sandfleet dev up")


async def _show(stack: "Stack") -> None:
    from sandfleet.devstack.e2b import pool_manifest

    manifest = pool_manifest("base")
    pool = manifest["metadata"]["name"]
    async with AsyncClient(stack.nats_url, owner="alice") as client:
        heading(f"Applying the SandboxSet {pool}")
        async with await Kube.connect(str(stack.kubeconfig)) as kube:
            await kube.apply(SANDBOX_SETS, manifest)
        await _show_when_full(client)

        heading("Claiming a sandbox over NATS")
        started = time.perf_counter()
        async with client.claim(pool, id="job-17", env_vars={"GREETING": "Hello"}) as sandbox:
            typer.echo(
                f"Got {sandbox.name}, id {sandbox.id}, in {(time.perf_counter() - started) * 1000:.0f} ms"
            )

            heading("Running commands in it")
            for command in COMMANDS:
                typer.echo(f"$ {command}")
                done = await sandbox.run(command, timeout_seconds=FILL_SECONDS)
                typer.echo(done.stdout + done.stderr, nl=False)
                if done.exit_code:
                    raise SandfleetError(Code.SETUP_FAILED, f"the command exited with {done.exit_code}")

            heading("Fetching a page from the server that it now runs, through the gateway")
            typer.echo(f"GET {sandbox.url_for(PORT)}")
            async with aiohttp.request("GET", sandbox.url_for(PORT), headers=sandbox.headers) as response:
                response.raise_for_status()
                typer.echo(f"{response.status} {(await response.text()).strip()}")

            heading("The pool refills")
            await _show_when_full(client)
            heading("Releasing the sandbox")
        ended = await client.get(sandbox.id)
        typer.echo(f"{ended.id} is {ended.state} ({ended.reason})")

    heading("The event trail: sandfleet tail --since 10m")
    await _wait_for_event(stack.nats_url, "released")
    await print_stream(stack.nats_url, Filters(), None, 600, False, Format.TABLE)


async def _show_when_full(client: AsyncClient) -> None:
    started = time.monotonic()
    while not ((pools := await client.pools()) and pools[0].available == pools[0].desired):
        if time.monotonic() - started > FILL_SECONDS:
            print_pools(pools)
            raise SandfleetError(Code.TIMEOUT, f"the pool did not fill within {FILL_SECONDS} s")
        await asyncio.sleep(POLL_SECONDS)
    typer.echo(f"Full after {time.monotonic() - started:.1f} s")
    print_pools(pools)


async def _wait_for_event(nats_url: str, kind: str) -> None:
    """Events trail the work by a moment."""
    bus = await connect(nats_url)
    try:
        events = tail(bus, subjects.EVENTS_STREAM, f"{subjects.EVENTS}.*.*.{kind}", since=0, follow=True)
        async with asyncio.timeout(FILL_SECONDS), contextlib.aclosing(events):
            await anext(events)
    finally:
        await bus.close()
