"""`sandfleet shards inject`."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from sandfleet.cli.shards.manifests import MAX_BYTES, ManifestError, read_manifest, write_manifest
from sandfleet.cli.shared.output import fail, printable
from sandfleet.messages.labels import is_subdomain
from sandfleet.resources.sharding.sidecar import (
    HEALTH_PORT,
    NATS_URL_KEY,
    PORT,
    Injection,
    InjectionError,
    inject_into,
    nats_files,
)

STANDARD_INPUT = "-"


def inject(
    image: Annotated[str, typer.Option(help="Sandfleet's image, as the cluster pulls it.")],
    file: Annotated[str, typer.Argument(help="A manifest, or - for standard input.")] = STANDARD_INPUT,
    name: Annotated[
        list[str] | None, typer.Option(help="The operator's workload, if there are several. Repeatable.")
    ] = None,
    container: Annotated[
        list[str] | None,
        typer.Option(help="A container to send through the proxy. Repeatable. By default all."),
    ] = None,
    kubeconfig_flag: Annotated[
        bool,
        typer.Option("--kubeconfig-flag", help="Pass --kubeconfig to an operator that ignores $KUBECONFIG."),
    ] = False,
    nats_secret: Annotated[
        str, typer.Option(help="The Secret beside the pod that holds the NATS URL.")
    ] = "shard-proxy",
    nats_secret_key: Annotated[str, typer.Option(help="The Secret's key for the NATS URL.")] = NATS_URL_KEY,
    nats_ca_key: Annotated[str, typer.Option(help="The Secret's key for the CA certificate of NATS.")] = "",
    nats_credentials_key: Annotated[str, typer.Option(help="The Secret's key for a .creds file.")] = "",
    port: Annotated[int, typer.Option(min=1024, max=65535, help="The proxy's port on loopback.")] = PORT,
    health_port: Annotated[
        int, typer.Option(min=1024, max=65535, help="Its probe and metrics port.")
    ] = HEALTH_PORT,
) -> None:
    """Print an operator's manifest with the shard-proxy added to its pods."""
    injection = Injection(
        image=image,
        nats_secret=nats_secret,
        nats_secret_key=nats_secret_key,
        nats_files=nats_files(nats_ca_key, nats_credentials_key),
        port=port,
        health_port=health_port,
        names=name or (),
        containers=container or (),
        kubeconfig_flag=kubeconfig_flag,
    )
    if mistakes := list(_mistakes_in(injection)):
        raise typer.BadParameter("; ".join(mistakes))
    source = "standard input" if file == STANDARD_INPUT else file
    try:
        documents = read_manifest(_read(file))
        inject_into(documents, injection)
    except OSError as error:
        fail(f"cannot read {source}: {error.strerror}")
    except ManifestError as error:
        fail(f"cannot read {source}: {error}")
    except InjectionError as error:
        typer.echo("\n".join(f"error: {printable(cause)}" for cause in error.causes), err=True)
        raise typer.Exit(1) from None
    typer.echo(write_manifest(documents).encode(), nl=False)


def _mistakes_in(injection: Injection) -> Iterator[str]:
    if not re.fullmatch(r"[!-~]+", injection.image):
        yield "--image must be an image's name"
    if not is_subdomain(injection.nats_secret):
        yield "--nats-secret must be a Secret's name"
    for key in (injection.nats_secret_key, *injection.nats_files.values()):
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,253}", key):
            yield f"a Secret's key must be made of letters, digits, ., _ and -, unlike {key!r}"
    if injection.port == injection.health_port:
        yield "--port and --health-port must differ"


def _read(file: str) -> bytes:
    if file != STANDARD_INPUT:
        with Path(file).open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    if sys.stdin.isatty():
        raise ManifestError("it is a terminal; name a file or pipe a manifest in")
    return sys.stdin.buffer.read(MAX_BYTES + 1)
