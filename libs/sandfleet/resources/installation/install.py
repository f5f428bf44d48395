"""Puts our CRDs into a cluster."""

import asyncio
from collections.abc import Collection

from sandfleet.kube import Json, Kube, Resource
from sandfleet.kube.resource import CRDS, NAMESPACES
from sandfleet.resources.conditions import is_true
from sandfleet.resources.installation.crds import definitions
from sandfleet.resources.names import MANAGED_BY_LABEL, MANAGER, SANDBOXES

ESTABLISH_SECONDS = 30
POLL_SECONDS = 0.05


class InstallError(Exception):
    """The cluster's state rules out installing or uninstalling."""


async def install_crds(kube: Kube, only: Collection[Resource] | None = None) -> list[str]:
    """Create or update every CRD and wait until it is served. Changes none if another system owns one."""
    wanted = {crd["metadata"]["name"]: crd for crd in definitions()}
    if only is not None:
        wanted = {str(resource): wanted[str(resource)] for resource in only}
    for name in wanted:
        present = await kube.get(CRDS, "", name)
        if present and present["metadata"].get("labels", {}).get(MANAGED_BY_LABEL) != MANAGER:
            raise InstallError(
                f"the CRD {name} belongs to another system: it lacks the label {MANAGED_BY_LABEL}={MANAGER}. "
                "Two controllers would fight over its objects, so nothing was installed."
            )
    await asyncio.gather(*(_establish(kube, name, crd) for name, crd in wanted.items()))
    return list(wanted)


async def ensure_namespace(kube: Kube, name: str) -> None:
    if await kube.get(NAMESPACES, "", name) is None:
        await kube.create(NAMESPACES, {"metadata": {"name": name}})


async def refuse_sandboxes_in(kube: Kube, system_namespace: str) -> None:
    """The services may make no Pod there, so these could be neither replaced nor resumed."""
    if found := [obj["metadata"]["name"] async for obj in kube.items(SANDBOXES, system_namespace)]:
        raise InstallError(
            f"{len(found)} sandboxes, such as {found[0]}, are in {system_namespace}, where a Pod can read "
            "Sandfleet's keys. Move their pools to another namespace and release them first."
        )


async def _establish(kube: Kube, name: str, crd: Json) -> None:
    try:
        async with asyncio.timeout(ESTABLISH_SECONDS):
            current = await kube.apply(CRDS, crd)
            while not is_true(current.get("status", {}), "Established"):
                await asyncio.sleep(POLL_SECONDS)
                current = await kube.get(CRDS, "", name) or {}
    except TimeoutError:
        raise InstallError(f"the CRD {name} was not established within {ESTABLISH_SECONDS} s") from None
