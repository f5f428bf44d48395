"""Keeps each owner's `Budget` in step with its pools and its SandboxOwner."""

from sandfleet.kube import Key, clock
from sandfleet.pool_autoscaler.model.budget import Ask, Budget, Use
from sandfleet.pool_autoscaler.sizes import PoolSizes, SizedPool
from sandfleet.resources.declared import Declared
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal


class Budgets:
    def __init__(self, owners: Cache[Declared], sizes: PoolSizes, default: int) -> None:
        self._by_owner = owners.index(_owner_named)
        self._sizes = sizes
        self._default = default
        self._budgets: dict[str, Budget] = {}
        self.due: Signal[[Key]] = Signal()
        """With a pool whose share has changed."""

    def limit(self, owner: str) -> int:
        """Of several SandboxOwners, the first by name counts, as for claims."""
        declared = min(self._by_owner[owner], key=lambda each: each.key, default=None)
        return int(declared.spec.get("maxWarmSandboxes", self._default)) if declared else self._default

    def grant(self, pool: SizedPool, ask: Ask) -> int:
        """How many of them the pool may have, in all clusters."""
        if not (owner := pool.owner):
            return ask.size
        budget = self._budget(owner)
        self._settle(owner, budget.ask(pool.key, ask))
        return budget.granted(pool.key)

    def withdraw(self, pool: SizedPool) -> None:
        """For a pool that is no longer scaled. Its size then counts as it is."""
        self.grant(pool, Ask(0))

    def on_owner_change(self, old: Declared | None, new: Declared | None) -> None:
        for owner in {_owner_named(each) for each in (old, new) if each} & self._budgets.keys():
            self._budgets[owner].limit = self.limit(owner)
            self._settle(owner, True)

    def on_pool_change(self, old: SizedPool | None, new: SizedPool | None) -> None:
        changed = new or old
        pool = self._sizes.pools.get(changed.home) if changed and changed.home else None
        owner = pool and pool.owner
        if old and old.home == old.key and (former := old.owner) and former != owner:
            budget = self._budget(former)
            self._settle(former, budget.use(old.key, Use()) | budget.ask(old.key, None))
        if pool and owner:
            floors = pool.floors
            announced = sum(floors.keep.values()) if floors and floors.until.timestamp() > clock.now() else 0
            use = Use(sum(self._sizes.of(pool).values()), announced)
            self._settle(owner, self._budget(owner).use(pool.key, use))

    def _budget(self, owner: str) -> Budget:
        return self._budgets.get(owner) or self._budgets.setdefault(owner, Budget(self.limit(owner)))

    def _settle(self, owner: str, has_changed: bool) -> None:
        budget = self._budgets[owner]
        for pool in budget.divide() if has_changed else ():
            self.due.emit(pool)
        if budget.is_empty:
            del self._budgets[owner]


def _owner_named(declared: Declared) -> str:
    return str(declared.spec.get("owner", declared.key.name))
