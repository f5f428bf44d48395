"""Puts this half of the service together."""

from collections.abc import Callable, Coroutine, Iterable
from typing import Any, TypeVar

from sandfleet.kube import HUB, Key, clock
from sandfleet.resources import names
from sandfleet.resources.keys.secret_access import NamespacedSecrets
from sandfleet.resources.templates.objects import Build
from sandfleet.runtime.audit import callers, log
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.caching.store import Versioned
from sandfleet.runtime.controller.reconciler import Reconcile, Reconciler
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.tasks import race
from sandfleet.template_builder.catalog import api, namespaces
from sandfleet.template_builder.catalog.admission import Admission
from sandfleet.template_builder.catalog.changes import Changes
from sandfleet.template_builder.catalog.credentials import PullSecrets, secrets_of_build, secrets_of_pool
from sandfleet.template_builder.catalog.pool_keeper import PoolKeeper
from sandfleet.template_builder.catalog.queries import Queries
from sandfleet.template_builder.catalog.template_keeper import TemplateKeeper
from sandfleet.template_builder.catalog.usage import Usage, pool_of_build, pool_of_snapshot
from sandfleet.template_builder.pools import Pools
from sandfleet.template_builder.settings import TemplateBuilderSettings
from sandfleet.template_builder.state import HubPool, State

CACHES = (names.SANDBOXES, names.CHECKPOINTS)
RULES = (Rule(names.SANDBOXES, ("get", "list")),)
SECRET_VERBS = ("list", "create", "delete")
PUBLISHES = (*api.PUBLISHES, *namespaces.PUBLISHES, *log.PUBLISHES, *callers.PUBLISHES)
SUBSCRIBES = api.SUBSCRIBES

WORKERS = 4
# A run of builds costs their Template one write.
GATHER_SECONDS = 0.25

T = TypeVar("T", bound=Versioned)


def set_up(
    runtime: Runtime[TemplateBuilderSettings], state: State, pools: Pools
) -> Callable[[], Coroutine[Any, Any, None]]:
    """Returns the work of one term of leadership."""
    events, usage = runtime.events, Usage(runtime, state)
    access = NamespacedSecrets(state.hub, runtime.service.name, runtime.settings.system_namespace)
    admission, queries, secrets = (
        Admission(state, events, log.AuditLog(runtime.bus, runtime.service.name)),
        Queries(state, runtime.bus),
        PullSecrets(state, access),
    )
    changes = Changes(state, queries, admission, secrets, usage, events)
    verbs = api.Api(runtime.bus, queries, changes, lambda: runtime.can_write(HUB))
    template_keeper = TemplateKeeper(
        state, admission, pools, usage, namespaces.DefaultNamespaces(state, runtime.bus)
    )
    pool_keeper = PoolKeeper(state, pools, usage, events)

    def loop(name: str, reconcile: Reconcile, keys: Callable[[], Iterable[Key]]) -> Reconciler:
        return runtime.reconciler(
            reconcile, name=name, keys=keys, workers=WORKERS, clusters=lambda: [HUB], now=clock.now
        )

    templates_loop = loop("templates", template_keeper.reconcile, template_keeper.keys)
    pools_loop = loop("pools", pool_keeper.reconcile, pool_keeper.keys)
    secrets_loop = loop("secrets", secrets.sweep, secrets.namespaces)

    def review_template(key: Key) -> None:
        templates_loop.enqueue_within(key, GATHER_SECONDS)

    def review_secrets(place: Key) -> None:
        secrets_loop.enqueue_within(place._replace(name=""), GATHER_SECONDS)

    def review_builds_of(pool: Key) -> None:
        for template in {build.template.key for build in usage.builds_of[pool]}:
            review_template(template)

    def on_last_sandbox(pool: Key) -> None:
        if not usage.has_sandboxes(pool):
            pools_loop.enqueue(pool)
            review_builds_of(pool)

    def on_build(old: Build | None, new: Build | None) -> None:
        if build := new or old:
            review_template(build.template.key)
        if old and set(secrets_of_build(old)) - set(secrets_of_build(new) if new else ()):
            review_secrets(old.key)

    def confinement_of(pool: HubPool) -> object:
        return pool.spec.get("owner"), state.pod_of(pool)

    def on_pool(old: HubPool | None, new: HubPool | None) -> None:
        if (pool := new or old) is None or (old and new and confinement_of(old) == confinement_of(new)):
            return None
        if not pool.is_built:  # Its runtime class may be the default.
            return pools_loop.enqueue_all()
        pools_loop.enqueue(pool.key)
        if new is None:
            review_builds_of(pool.key)
        if new is None and secrets_of_pool(pool):
            review_secrets(pool.key)
        return None

    state.builds.on_change(on_build)
    state.pools.on_change(on_pool)
    state.templates.on_change(lambda old, new: review_template(each.key) if (each := new or old) else None)
    for cache in (state.owners, state.pod_templates):
        cache.on_change(lambda *_: pools_loop.enqueue_all())
    _on_release(state.builds, pool_of_build, pools_loop.enqueue)
    _on_release(usage.snapshots, pool_of_snapshot, pools_loop.enqueue)
    _on_release(usage.sandboxes, lambda sandbox: sandbox.pool, on_last_sandbox)
    secrets.stored.connect(review_secrets)

    async def run_term() -> None:
        await runtime.wait_until(lambda: runtime.hosts.cache.loaded(HUB))
        await race(verbs.serve(), templates_loop.run(), pools_loop.run(), secrets_loop.run())

    return run_term


def _on_release(cache: Cache[T], pool_of: Callable[[T], Key | None], listener: Callable[[Key], None]) -> None:
    """Calls the listener with the pool that an object has stopped referring to."""

    def on_change(old: T | None, new: T | None) -> None:
        if old and (pool := pool_of(old)) and (new is None or pool_of(new) != pool):
            listener(pool)

    cache.on_change(on_change)
