"""`sandfleet demo --fleet`: one pool over three clusters, and a member that is lost in a burst."""

import asyncio
import os
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import typer

from sandfleet.cli.shared.display import heading, print_pools
from sandfleet.client import AsyncClient, Code, SandfleetError
from sandfleet.kube import Json, Kube
from sandfleet.kube.resource import NAMESPACES
from sandfleet.messages.replies import SandboxInfo
from sandfleet.resources import names
from sandfleet.resources.fleet import offloading

if TYPE_CHECKING:
    from sandfleet.devstack import Stack

MEMBERS = 2
NAMESPACE = "agents"
POOL = "workers"
SIZE = 10
BURST = 60
LOST = "member-1"
WAIT_SECONDS = 120
POLL_SECONDS = 0.1


async def show_fleet(stack: "Stack") -> None:
    async with AsyncClient(stack.nats_url, owner="alice") as client:
        heading(f"Offloading the namespace {NAMESPACE}, with a pool of {SIZE} that may be reflected")
        await _apply(stack)

        async def is_full() -> bool:
            return [pool.available for pool in await client.pools(NAMESPACE)] == [SIZE] * (MEMBERS + 1)

        await _until(is_full, "the pools did not fill")
        print_pools(await client.pools(NAMESPACE))

        heading(f"{SIZE * 2} claims at once: the hub runs dry, and they spill over")
        claimed: list[SandboxInfo] = []
        claimed += await asyncio.gather(*(client.claim(POOL, namespace=NAMESPACE) for _ in range(SIZE * 2)))
        _tally(claimed)

        heading(f"Once it has refilled: {BURST} claims at once, and {LOST} is stopped after the first few")
        await _until(is_full, "the pools did not refill")
        claims = [asyncio.ensure_future(client.claim(POOL, namespace=NAMESPACE)) for _ in range(BURST)]
        await asyncio.wait(claims, return_when=asyncio.FIRST_COMPLETED)
        still_open = sum(not claim.done() for claim in claims)
        typer.echo(f"Killing the API server of {LOST}, with {still_open} claims still open")
        os.kill(stack.pid(LOST), signal.SIGKILL)
        claimed += await asyncio.gather(*claims)
        _tally(claimed[-BURST:])
        typer.echo(
            f"All {BURST} were served, with {len({each.id for each in claimed[-BURST:]})} different sandboxes"
        )

        async def is_noticed() -> bool:
            return any(
                pool.cluster == LOST and "Unreachable" in str(pool.problem) for pool in await client.pools()
            )

        await _until(is_noticed, f"the loss of {LOST} was not noticed")
        print_pools(await client.pools(NAMESPACE))
        states = Counter(sandbox.state for sandbox in await client.list())
        typer.echo(
            "sandfleet list: " + ", ".join(f"{count} {state}" for state, count in sorted(states.items()))
        )

        heading(f"Starting {LOST} again, and searching the fleet with kubectl")
        await asyncio.to_thread(stack.start, LOST)
        await _search(stack, claimed)


async def _apply(stack: "Stack") -> None:
    def obj(api_version: str, kind: str, name: str, spec: Json, **metadata: Json) -> Json:
        meta = {"namespace": NAMESPACE, "name": name, **metadata}
        return {"apiVersion": api_version, "kind": kind, "metadata": meta, "spec": spec}

    container = {"name": "main", "image": "busybox:1", "command": ["sleep", "3600"]}
    spec = {"replicas": SIZE, "template": {"spec": {"containers": [container]}}}
    allowed = {"liqo.io/allow-reflection": "true"}
    async with await Kube.connect(str(stack.kubeconfig)) as kube:
        await kube.create(NAMESPACES, {"metadata": {"name": NAMESPACE}})
        await kube.create(
            names.OFFLOADINGS, obj(names.OFFLOADINGS.api_version, "NamespaceOffloading", offloading.NAME, {})
        )
        await kube.create(
            names.SANDBOX_SETS,
            obj(names.SANDBOX_SETS.api_version, "SandboxSet", POOL, spec, annotations=allowed),
        )


async def _search(stack: "Stack", claimed: list[SandboxInfo]) -> None:
    """Until it shows exactly what was handed out, so also until any stray lock has been removed."""
    command = ["kubectl", "--context", "search", "get", "sandboxes", "-A", "-l", f"{names.OWNER_LABEL}=alice"]
    wanted, lines = {(sandbox.cluster, sandbox.name) for sandbox in claimed}, list[str]()

    async def shows_all() -> bool:
        kubectl = await asyncio.create_subprocess_exec(
            *command, env=stack.env, stdout=asyncio.subprocess.PIPE, stderr=asyncio.subprocess.DEVNULL
        )
        lines[:] = (await kubectl.communicate())[0].decode().splitlines()
        columns = lines[0].split() if lines else []
        rows = (dict(zip(columns, line.split(), strict=False)) for line in lines[1:])
        return {(row["CLUSTER"], row["NAME"]) for row in rows} == wanted

    await _until(shows_all, "search did not find every sandbox")
    typer.echo(f"$ {' '.join(command)}")
    first_of_each = dict(sorted(wanted, reverse=True)).values()
    typer.echo(
        "\n".join(line for line in lines if line is lines[0] or set(line.split()) & set(first_of_each))
    )
    typer.echo(f"... {len(lines) - 1} in all, which are the {len(claimed)} that were claimed")


def _tally(claimed: list[SandboxInfo]) -> None:
    counts = Counter(sandbox.cluster for sandbox in claimed)
    typer.echo(", ".join(f"{count} in {cluster}" for cluster, count in sorted(counts.items())))


async def _until(holds: Callable[[], Awaitable[bool]], failure: str) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while not await holds():
        if time.monotonic() > deadline:
            raise SandfleetError(Code.TIMEOUT, f"{failure} within {WAIT_SECONDS} s")
        await asyncio.sleep(POLL_SECONDS)
