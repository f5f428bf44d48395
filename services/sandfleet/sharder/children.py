"""Keeps a root's children as it generates them. They only show its shards, and decide nothing."""

from collections.abc import Sequence

from sandfleet.kube import HUB, Conflict, Json, Kube, NotFound
from sandfleet.resources.names import SHARDING_CONFIGS
from sandfleet.runtime.caching.cache import Cache
from sandfleet.sharder.configs import ROOT_HASH_ANNOTATION, ROOT_LABEL, Child, Config, children_of, root_hash

# We add none, but a root that was exported from controller-mesh brings this one along.
IMPORTED_FINALIZER = "finalizer.ctrlmesh.kusionstack.io/protected"


async def keep_children(hub: Kube, cache: Cache[Config], configs: Sequence[Config], frozen: set[str]) -> None:
    """Those of a `frozen` root, which has a fault, stay as they are."""
    roots = [c for c in configs if "root" in c.spec and not (c.root_name or c.deleting or c.name in frozen)]
    wanted = {child.name: (root, child) for root in roots for child in children_of(root)}
    for config in configs:
        root, child = wanted.get(config.name, (None, None))
        if config.deleting:
            if IMPORTED_FINALIZER in config.finalizers:
                rest = [each for each in config.finalizers if each != IMPORTED_FINALIZER]
                await cache.write(config, {"metadata": {"finalizers": rest}})
        elif config.root_name and config.root_name not in frozen:
            if not root or not child or root.name != config.root_name:
                await cache.remove(config)
            elif config.spec != child.spec:
                await _update(hub, cache, config, root, child)
    for name in wanted.keys() - {config.name for config in configs}:
        root, child = wanted[name]
        obj = {"apiVersion": SHARDING_CONFIGS.api_version, "kind": "ShardingConfig", "spec": child.spec}
        try:
            cache.apply_response(
                HUB, await hub.create(SHARDING_CONFIGS, obj | {"metadata": _metadata(root, name)})
            )
        except Conflict:
            await cache.get_live_json(root.key._replace(name=name))


async def _update(hub: Kube, cache: Cache[Config], config: Config, root: Config, child: Child) -> None:
    try:
        written = await hub.set_fields(
            SHARDING_CONFIGS, *config.key[1:], config.version, {"spec": child.spec}
        )
    except (Conflict, NotFound):
        await cache.get_live_json(config.key)
    else:
        await cache.write(cache.apply_response(HUB, written), {"metadata": _metadata(root, child.name)})


def _metadata(root: Config, name: str) -> Json:
    owner = {"apiVersion": SHARDING_CONFIGS.api_version, "kind": "ShardingConfig", "controller": True}
    return {
        "namespace": root.key.namespace,
        "name": name,
        "labels": {ROOT_LABEL: root.name},
        "annotations": {ROOT_HASH_ANNOTATION: root_hash(root)},
        "ownerReferences": [owner | {"name": root.name, "uid": root.uid}],
    }
