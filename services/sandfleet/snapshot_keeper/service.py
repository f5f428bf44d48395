import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

from nats.aio.msg import Msg

from sandfleet.kube import HUB, KubeError, clock
from sandfleet.kube.resource import NAMESPACES, PODS, SECRETS
from sandfleet.resources.declared import Declared
from sandfleet.resources.keys import agent_keys
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.names import CHECKPOINTS, SANDBOX_OWNERS, SANDBOXES, TEMPLATE_BUILDS
from sandfleet.resources.sandboxes.checkpoint import Checkpoint
from sandfleet.runtime.controller.reconciler import NotYet
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes import snapshots
from sandfleet.runtime.sandboxes.pod_dialer import Connectors, PodDialer
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race
from sandfleet.runtime.telemetry.readiness import Gate
from sandfleet.runtime.turns import Turns
from sandfleet.snapshot_keeper import contents, sweeper
from sandfleet.snapshot_keeper.keeper import Keeper
from sandfleet.snapshot_keeper.layers import Layers
from sandfleet.snapshot_keeper.metrics import STORED_BYTES, UPLOAD_BYTES
from sandfleet.snapshot_keeper.outcomes import Outcomes
from sandfleet.snapshot_keeper.quota import Quota, owner_named_by
from sandfleet.snapshot_keeper.references import REFERRING, References, Referrer
from sandfleet.snapshot_keeper.restorer import Restorer
from sandfleet.snapshot_keeper.sandboxes import Placed, Sandboxes
from sandfleet.snapshot_keeper.saver import Saver
from sandfleet.snapshot_keeper.settings import SnapshotKeeperSettings
from sandfleet.snapshot_keeper.store import Store, StoreError, open_store
from sandfleet.snapshot_keeper.uploads import server as upload_server

WORKERS = 8
RETRY_SECONDS = 1
STORE_CHECK_SECONDS = 60

T = TypeVar("T")


async def run(runtime: Runtime[SnapshotKeeperSettings]) -> None:
    settings, bus, events, hub = runtime.settings, runtime.bus, runtime.events, runtime.kube(HUB)
    store_gate, hub_gate = runtime.readiness.gate("the snapshot store"), runtime.readiness.gate("the hub")
    checkpoints = runtime.cache(CHECKPOINTS, Checkpoint.read, where=HUB.__eq__)
    owners = runtime.cache(SANDBOX_OWNERS, Declared.read, where=HUB.__eq__)
    placed = runtime.cache(SANDBOXES, Placed.read)

    def hosts() -> list[str]:
        return [member.name for member in runtime.hosts.all() if member.has_sandboxes]

    referrers = [
        runtime.cache(each, Referrer.read, where=HUB.__eq__, optional=each == TEMPLATE_BUILDS)
        for each in REFERRING
    ]
    references = References(hub, referrers, placed, hosts)
    quota = Quota(settings, owners, checkpoints, clock.now, references.is_known_to)
    layers = Layers(checkpoints, references.is_known_to, quota.layer_budget)
    keyring = Keyring(settings.signing_keys.get_secret_value())
    sandboxes = Sandboxes(placed, runtime.clusters, keyring, hosts)
    dialer = PodDialer(Connectors(settings.connector_server, keyring), runtime.hosts.is_direct)
    store = await _patiently(store_gate, lambda: _checked_store(settings.snapshot_store))
    home = await _patiently(hub_gate, lambda: hub.call("GET", NAMESPACES.path("", settings.system_namespace)))
    hub_mark = contents.hub_mark(home["metadata"]["uid"])

    keys = agent_keys.AgentKeys(hub, settings.system_namespace)
    outcomes = Outcomes(checkpoints, events, settings.default_retention)
    saves, restores = Turns("saves", settings.saves_at_once), Turns("restores", settings.restores_at_once)
    saver = Saver(settings, store, hub_mark, sandboxes, keys, dialer, quota, saves, outcomes)
    restorer = Restorer(bus, hub, events, store, checkpoints, sandboxes, keys, dialer, restores)
    keeper = Keeper(checkpoints, store, sandboxes, saver, restorer, outcomes, events, references, layers)
    uploads = upload_server.UploadServer(bus, store, hub_mark, settings, quota.check_admitted, clock.now)

    async def expire_uploads() -> None:
        try:
            await uploads.expire()
        except StoreError as error:
            raise NotYet(error.cause) from error

    async def sweep() -> None:
        try:
            await sweeper.sweep(store, hub_mark, checkpoints.values, clock.now())
        except StoreError as error:
            raise NotYet(error.cause) from error

    async def answer_ping(message: Msg) -> None:
        if checkpoints.loaded(HUB):
            await bus.publish_best_effort(message.reply, b"")

    async def answer_look_up(message: Msg) -> None:
        missing = await keeper.missing_part_of(message.data.decode(errors="replace"))
        await bus.publish_best_effort(message.reply, (missing or "").encode())

    async def receive_look_up(message: Msg) -> None:
        runtime.spawn(answer_look_up(message))

    async def run_term() -> None:
        # A restore that came sooner might not find the member of its sandbox connected.
        await runtime.wait_until(lambda: runtime.loaded(HUB) and runtime.hosts.cache.loaded(HUB))
        await race(
            loop.run(), keeper.run_saves(), restorer.serve(), sweeps.run(), uploads.serve(), expiries.run()
        )

    loop = runtime.reconciler(
        keeper.reconcile, keys=checkpoints.keys, workers=WORKERS, clusters=lambda: [HUB], now=clock.now
    )
    sweeps = runtime.every(sweeper.SWEEP_SECONDS, sweep, name="sweep")
    expiries = runtime.every(upload_server.EXPIRE_SECONDS, expire_uploads, name="uploads")
    checkpoints.on_change(keeper.on_checkpoint_change)
    owners.on_change(lambda old, new: layers.review(owner_named_by(each)) if (each := new or old) else None)
    references.changed.connect(keeper.on_reference_change)
    layers.due.connect(loop.enqueue)
    placed.on_change(keeper.on_sandbox_change)
    keeper.due.connect(loop.enqueue)
    restorer.ended.connect(loop.enqueue)
    runtime.count_queue(lambda: saves.waiting() + restores.waiting())
    STORED_BYTES.set_function(lambda: sum(each.size_bytes for each in checkpoints.values()))
    UPLOAD_BYTES.set_function(uploads.stored_bytes)
    runtime.spawn(_keep_checking(store_gate, store))
    async with (
        bus.subscription(snapshots.PING, answer_ping),
        bus.subscription(snapshots.LOOK_UP, receive_look_up, "keepers"),
    ):
        await runtime.lead(run_term)


async def _checked_store(location: str) -> Store:
    store = open_store(location)
    await store.check()
    return store


async def _keep_checking(gate: Gate, store: Store) -> NoReturn:
    while True:
        await asyncio.sleep(STORE_CHECK_SECONDS)
        await _patiently(gate, store.check)


async def _patiently(gate: Gate, work: Callable[[], Awaitable[T]]) -> T:
    """Tries until it works. Meanwhile the gate says why it does not."""
    while True:
        try:
            result = await work()
        except (StoreError, KubeError) as error:
            gate.close(error.cause if isinstance(error, StoreError) else error)
            await asyncio.sleep(RETRY_SECONDS)
        else:
            gate.open()
            return result


SERVICE = Service(
    name="snapshot-keeper",
    summary="Saves snapshots of sandboxes into the store, restores and removes them, and keeps uploads.",
    settings=SnapshotKeeperSettings,
    run=run,
    elected=True,
    serves_hosts=True,
    reconciles=True,
    caches=(CHECKPOINTS, SANDBOXES, SANDBOX_OWNERS, *REFERRING),
    rules=(
        Rule(CHECKPOINTS, ("get", "patch", "delete")),
        Rule(CHECKPOINTS, ("patch",), "status"),
        Rule(SANDBOXES, ("get", "list")),
        *(Rule(each, ("list",)) for each in REFERRING),
        Rule(PODS, ("get",)),
    ),
    system_rights=(
        Rule(NAMESPACES, ("get",)),
        Rule(SECRETS, ("get",), names=(agent_keys.SECRET_NAME,)),
    ),
    publishes=("_R_.>",),  # Replies into a tenant's account.
    subscribes=(snapshots.RESTORE, snapshots.PING, snapshots.LOOK_UP, *upload_server.SUBSCRIBES),
)
