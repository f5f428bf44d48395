"""Puts this half of the service together."""

from collections.abc import Callable, Coroutine
from typing import Any

from sandfleet.kube import HUB, clock
from sandfleet.kube.resource import PODS
from sandfleet.resources.names import CHECKPOINTS
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes import snapshots, uploads
from sandfleet.runtime.tasks import race
from sandfleet.runtime.turns import Turns
from sandfleet.template_builder.building import logs, sandboxes
from sandfleet.template_builder.building.builder import Builder
from sandfleet.template_builder.building.layers import Layer, Layers
from sandfleet.template_builder.building.metrics import RUNS
from sandfleet.template_builder.building.run import Means
from sandfleet.template_builder.pools import Pools
from sandfleet.template_builder.settings import TemplateBuilderSettings
from sandfleet.template_builder.state import State

CACHES = (CHECKPOINTS,)
RULES = (
    Rule(CHECKPOINTS, ("get", "create", "patch")),
    Rule(CHECKPOINTS, ("patch",), "status"),
    Rule(PODS, ("get",)),
)
PUBLISHES = (snapshots.PING, snapshots.LOOK_UP, *uploads.PUBLISHES, *logs.PUBLISHES, *sandboxes.PUBLISHES)
SUBSCRIBES = sandboxes.SUBSCRIBES

WORKERS = 16
TURN_WAIT_SECONDS = 6 * 3600


def set_up(
    runtime: Runtime[TemplateBuilderSettings], state: State, pools: Pools
) -> Callable[[], Coroutine[Any, Any, None]]:
    """Returns the work of one term of leadership."""
    settings, bus = runtime.settings, runtime.bus
    turns = Turns("builds", settings.builds_at_once, settings.builds_at_once_per_owner, TURN_WAIT_SECONDS)
    layers = Layers(state.hub, bus, runtime.cache(CHECKPOINTS, Layer.read, where=HUB.__eq__))
    claims = sandboxes.Sandboxes(bus, runtime.kube, settings.gateway_url)
    means = Means(bus, pools, layers, claims, turns, settings.build_seconds)
    builder = Builder(state.builds, means, runtime.events, runtime.spawn)
    loop = runtime.reconciler(
        builder.reconcile,
        name="building",
        keys=state.builds.keys,
        workers=WORKERS,
        clusters=lambda: [HUB],
        now=clock.now,
    )
    state.builds.on_change(lambda old, new: loop.enqueue(each.key) if (each := new or old) else None)
    builder.due.connect(loop.enqueue)
    runtime.own_stream(logs.stream_spec(settings.stream_replicas))
    RUNS.labels("running").set_function(turns.running)
    RUNS.labels("waiting").set_function(turns.waiting)
    return lambda: race(loop.run(), builder.keep_runs())
