"""What the commands that work on the hub's API server share."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

import typer

from sandfleet.cli.shared.output import Format, fail
from sandfleet.cli.shared.running import run, with_flags
from sandfleet.kube import Kube, KubeError, NotServed
from sandfleet.resources import registration
from sandfleet.resources.installation.install import InstallError
from sandfleet.resources.registration import RegistrationError

T = TypeVar("T")

Kubeconfig = Annotated[
    str | None,
    typer.Option(
        envvar="SANDFLEET_KUBECONFIG",
        help="The hub's kubeconfig. By default $KUBECONFIG, else ~/.kube/config.",
    ),
]
HubContext = Annotated[
    str | None,
    typer.Option(envvar="SANDFLEET_CONTEXT", help="The hub's context. By default the current one."),
]
SystemNamespace = Annotated[
    str, typer.Option(envvar="SANDFLEET_SYSTEM_NAMESPACE", help="Where Sandfleet is installed.")
]


def hub_command(work: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Passes `work` a connection to the hub as its first argument, and adds --kubeconfig and --context."""

    def command(kubeconfig: str | None, context: str | None, **given: Any) -> None:
        with_hub(lambda hub: work(hub, **given), kubeconfig, context, given.get("output", Format.TABLE))

    return with_flags(command, work, {"kubeconfig": Kubeconfig, "context": HubContext})


def with_hub(
    work: Callable[[Kube], Awaitable[T]],
    kubeconfig: str | None,
    context: str | None,
    output: Format = Format.TABLE,
) -> T:
    """Runs `work` with a connection to the hub, and turns its errors into a message and an exit."""

    async def connected() -> T:
        async with await registration.connect(kubeconfig, context) as hub:
            return await work(hub)

    try:
        return run(connected(), output)
    except (RegistrationError, InstallError) as error:
        fail(str(error))
    except NotServed:
        fail("the hub lacks our CRDs: run `sandfleet install`, or name the hub's context")
    except KubeError as error:
        fail(f"in the hub: {error}")
