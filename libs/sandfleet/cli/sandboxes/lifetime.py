"""extend, pause, resume and update."""

import time
from typing import Annotated

import typer

from sandfleet.cli.shared.display import show_sandbox
from sandfleet.cli.shared.options import ClaimId, NatsUrl, Output, Owner, SandboxId, duration_option
from sandfleet.cli.shared.output import Format
from sandfleet.cli.shared.running import with_client

app = typer.Typer()

Timeout = Annotated[
    float | None, duration_option("How long to wait for it. By default 60s; 0 does not wait.")
]


@app.command()
def extend(
    lifetime: Annotated[float, duration_option("How long from now it is to live.")],
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    shorten: Annotated[bool, typer.Option("--shorten", help="Also move an end that was later.")] = False,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Keep a sandbox for longer."""
    changed = with_client(
        lambda client: client.extend(sandbox, claim=claim, lifetime_seconds=lifetime, shorten=shorten),
        nats_url,
        owner,
        output,
    )
    end = changed.pauses_at or changed.expires_at
    if not shorten and changed.state != "paused" and end and end.timestamp() > time.time() + lifetime + 1:
        typer.echo("Its end was later than that already, and stays. --shorten would move it.", err=True)
    show_sandbox(changed, output)


@app.command()
def pause(
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    after: Annotated[float | None, duration_option("Pause it then, not now.")] = None,
    keep: Annotated[
        float | None, duration_option("How long to keep it after the pause. By default 30 days.")
    ] = None,
    accept_data_loss: Annotated[
        bool, typer.Option("--accept-data-loss", help="Pause it although it has no volumes.")
    ] = False,
    timeout: Timeout = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Stop a sandbox's Pod. Its volumes, id and token are kept; its memory and other files are not."""
    changed = with_client(
        lambda client: client.pause(
            sandbox,
            claim=claim,
            after_seconds=after,
            keep_seconds=keep,
            accept_data_loss=accept_data_loss,
            timeout_seconds=timeout,
        ),
        nats_url,
        owner,
        output,
    )
    show_sandbox(changed, output)


@app.command()
def resume(
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    lifetime: Annotated[float | None, duration_option("Also extend it.")] = None,
    accept_data_loss: Annotated[
        bool, typer.Option("--accept-data-loss", help="Replace a deleted volume by an empty one.")
    ] = False,
    timeout: Timeout = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Start a paused sandbox again."""
    changed = with_client(
        lambda client: client.resume(
            sandbox,
            claim=claim,
            lifetime_seconds=lifetime,
            accept_data_loss=accept_data_loss,
            timeout_seconds=timeout,
        ),
        nats_url,
        owner,
        output,
    )
    show_sandbox(changed, output)


@app.command()
def update(
    image: Annotated[str, typer.Option(help="One that the pool allows, or the one that it began with.")],
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    timeout: Timeout = None,
    owner: Owner = None,
    nats_url: NatsUrl = None,
    output: Output = Format.TABLE,
) -> None:
    """Change the image of a sandbox's first container in place."""
    changed = with_client(
        lambda client: client.update(sandbox, claim=claim, image=image, timeout_seconds=timeout),
        nats_url,
        owner,
        output,
    )
    show_sandbox(changed, output)
