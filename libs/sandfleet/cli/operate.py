"""`sandfleet run` and `sandfleet install`."""

from typing import Annotated

import typer

from sandfleet.cli import common
from sandfleet.kube import CredentialsError, Kube, KubeError
from sandfleet.resources.install import InstallError, ensure_namespace, install_crds
from sandfleet.resources.names import SYSTEM_NAMESPACE
from sandfleet.runtime.service import load_service, load_sidecar, service_names, sidecar_names

app = typer.Typer()

RUNNABLE = [*service_names(), *sidecar_names()]


@app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})
def run(context: typer.Context, service: Annotated[str, typer.Argument(help=", ".join(RUNNABLE))]) -> None:
    """Run one service or sidecar. `sandfleet run SERVICE --help` lists its settings."""
    if service not in RUNNABLE:
        raise typer.BadParameter(f"must be one of {', '.join(RUNNABLE)}", param_hint="SERVICE")
    if service in sidecar_names():
        load_sidecar(service)(context.args)
        return
    from sandfleet.runtime.main import main

    main(load_service(service), context.args)


@app.command()
def install(
    kubeconfig: Annotated[str | None, typer.Option(envvar="SANDFLEET_KUBECONFIG")] = None,
    context: Annotated[str | None, typer.Option(envvar="SANDFLEET_CONTEXT")] = None,
    system_namespace: Annotated[str, typer.Option(envvar="SANDFLEET_SYSTEM_NAMESPACE")] = SYSTEM_NAMESPACE,
) -> None:
    """Put the CRDs, and the namespace for the services' Leases, into a cluster."""

    async def put_in_place() -> list[str]:
        async with await Kube.connect(kubeconfig, context) as kube:
            crds = await install_crds(kube)
            await ensure_namespace(kube, system_namespace)
            return [*crds, f"namespace {system_namespace}"]

    try:
        installed = common.run(put_in_place())
    except (CredentialsError, KubeError, InstallError) as error:
        common.fail(str(error))
    typer.echo("\n".join(f"installed {what}" for what in installed))
