"""What keeps an object or a namespace from leaving a member: its sandboxes. Asked of the member itself."""

import contextlib

from sandfleet.kube import Json, Kube, NotFound, clock
from sandfleet.messages.replies import State
from sandfleet.reflector.model.references import Reference, references_in
from sandfleet.resources.names import CLAIM_LABEL, SANDBOX_SETS, SANDBOXES, WITHDRAWN_ANNOTATION
from sandfleet.resources.sandboxes.sandbox import Sandbox

RECHECK_SECONDS = 2


async def live_sandboxes(kube: Kube, namespace: str, labels: str = "") -> int:
    """Unclaimed ones count too, since a claim may take one at any moment."""
    return sum([_is_live(obj) async for obj in kube.items(SANDBOXES, namespace, labels=labels)])


async def is_in_use(kube: Kube, namespace: str, reference: Reference) -> bool:
    """By a sandbox, which keeps the template that it was made from."""
    async with contextlib.aclosing(kube.pages(SANDBOXES, namespace)) as pages:
        async for page in pages:
            if any(reference in references_in(obj["spec"]) and _is_live(obj) for obj in page["items"]):
                return True
    return False


def _is_live(sandbox: Json) -> bool:
    return Sandbox.read("", sandbox).state(clock.now()) is not State.ENDED


def withdrawal(pool: Json) -> Json | None:
    """The patch that empties a pool and keeps claims from it, unless it has had that."""
    if WITHDRAWN_ANNOTATION in pool["metadata"].get("annotations", {}) and not pool["spec"]["replicas"]:
        return None
    return {"metadata": {"annotations": {WITHDRAWN_ANNOTATION: "true"}}, "spec": {"replicas": 0}}


async def drain(kube: Kube, namespace: str, *, is_served: bool) -> int:
    """Empties the pools of a namespace that is about to be deleted, and returns the sandboxes left.

    In a member that is no longer served, nothing removes the stock and no claim takes it.
    """
    async for pool in kube.items(SANDBOX_SETS, namespace):
        if patch := withdrawal(pool):
            with contextlib.suppress(NotFound):
                await kube.patch(SANDBOX_SETS, namespace, pool["metadata"]["name"], patch)
    return await live_sandboxes(kube, namespace, "" if is_served else CLAIM_LABEL)
