"""`sandfleet console`."""

import os
import time
from typing import Annotated

import aiohttp
import typer

from sandfleet.cli.shared.hub import HubContext, Kubeconfig, SystemNamespace, with_hub
from sandfleet.cli.shared.output import fail, printable
from sandfleet.cli.shared.running import run
from sandfleet.kube import Kube
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.keys.console import ADMIN, LIFETIME_SECONDS, Pass, ensure_signing_key
from sandfleet.resources.keys.notes import note_keys
from sandfleet.resources.names import SYSTEM_NAMESPACE

KEY_VARIABLE = "E2B_API_KEY"
ANSWER_SECONDS = 10

app = typer.Typer()


@app.command()
def console(
    url: Annotated[
        str | None, typer.Option(envvar="SANDFLEET_CONSOLE_URL", help="The console's URL.")
    ] = None,
    admin: Annotated[
        bool, typer.Option("--admin", help="Sign in as the administrator, by the hub's kubeconfig.")
    ] = False,
    end_sessions: Annotated[
        bool,
        typer.Option(
            "--end-sessions", help="Sign everybody out, by the hub's kubeconfig, and print no link."
        ),
    ] = False,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
    kubeconfig: Kubeconfig = None,
    context: HubContext = None,
) -> None:
    """Print a link that signs in to the console, as the owner of $E2B_API_KEY."""
    if end_sessions:
        with_hub(lambda hub: _renew_key(hub, system_namespace), kubeconfig, context)
        typer.echo("ended every session and link")
        return
    if not url or not url.startswith(("http://", "https://")):
        fail("give the console's URL, such as http://localhost:3100, in --url or $SANDFLEET_CONSOLE_URL")
    url = url.rstrip("/")
    if admin:
        signing_key = with_hub(lambda hub: ensure_signing_key(hub, system_namespace), kubeconfig, context)
        link, who, hint = str(Pass.issue("link", ADMIN, signing_key, time.time())), "the administrator", ""
    elif key := os.environ.get(KEY_VARIABLE):
        (link, who), hint = run(_owners_link(url, key)), " For the whole fleet, add --admin."
    else:
        fail(f"set ${KEY_VARIABLE} to a key from `sandfleet keys create`, or give --admin")
    # A browser sends a fragment to no server.
    typer.echo(printable(f"{url}/#sign-in={link}"))
    minutes = LIFETIME_SECONDS["link"] // 60
    typer.echo(printable(f"Open it within {minutes} minutes to sign in as {who}.{hint}"), err=True)


async def _renew_key(hub: Kube, system_namespace: str) -> None:
    key_id, _ = await ensure_signing_key(hub, system_namespace, renew=True)
    await note_keys(hub, system_namespace, "ConsoleKey", created=[key_id])


async def _owners_link(url: str, key: str) -> tuple[str, str]:
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=ANSWER_SECONDS)) as http,
            http.post(f"{url}/api/link", json={"key": key}, allow_redirects=False) as response,
        ):
            answer = await response.json()
        if not response.ok:
            code = Code.FORBIDDEN if response.status < 500 else Code.UNAVAILABLE
            raise SandfleetError(code, answer["error"]["message"])
        return answer["link"], f"{answer['owner']} in {answer['namespace']}"
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        cause = str(error) or type(error).__name__
        raise SandfleetError(Code.UNAVAILABLE, f"no console answers at {url} ({cause})") from None
