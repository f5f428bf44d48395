"""What a ShardingConfig asks for: its shards, and a root's children. Pure."""

import hashlib
import re
from collections import Counter
from dataclasses import dataclass
from typing import Self

import orjson

from sandfleet.kube import Json
from sandfleet.messages.labels import Selector, check_key, check_value, is_subdomain, quoted
from sandfleet.messages.shards import Limit, RelatedResources, shard_lock
from sandfleet.resources.declared import Declared
from sandfleet.resources.sharding import slices
from sandfleet.resources.sharding.ledger import Shard
from sandfleet.resources.sharding.slices import ANY, BUCKET_LABEL, BUCKETS, NAMESPACE_LABEL, Slice
from sandfleet.sharder.overlap import example_in

ROOT_LABEL = f"{slices.PREFIX}/auto-sharding-root"
ROOT_HASH_ANNOTATION = f"{slices.PREFIX}/auto-sharding-hash"
POD_NAME_LABEL = "statefulset.kubernetes.io/pod-name"
MAX_REPLICAS = 256
MAX_NAME_CHARS = 63
MAX_RESOURCES = 64
# The ledger, a ConfigMap of at most 1 MiB, holds each spec once and twice more for each replica.
MAX_SPECS_BYTES = 512 << 10


class Invalid(Exception):
    pass


@dataclass(slots=True)
class Config(Declared):
    """A cached ShardingConfig."""

    root_name: str | None = None
    """Set on a child that we generated."""

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta = obj["metadata"]
        owners = {
            each["name"] for each in meta.get("ownerReferences", ()) if each["kind"] == "ShardingConfig"
        }
        root_name = meta.get("labels", {}).get(ROOT_LABEL)
        config = super(Config, cls).read(cluster, obj)  # A dataclass with slots is made anew.
        config.root_name = root_name if root_name in owners else None
        return config

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def has_pods(self) -> bool:
        return any(self.spec.get("selector", {}).values()) or "targetStatefulSet" in self.spec.get("root", {})


@dataclass(frozen=True)
class Child:
    """A ShardingConfig that a root generates."""

    name: str
    spec: Json
    ordinals: list[int]


def shards_of(config: Config) -> list[Shard]:
    if "root" not in config.spec:
        if not config.spec.get("limits"):
            raise Invalid("give spec.limits, or spec.root")
        return [_shard(config, config.name, config.spec, "spec.limits", None)]
    field = "spec.root.resourceSelector"
    shards = [_shard(config, child.name, child.spec, field, child.ordinals) for child in children_of(config)]
    if shards:
        _check_matchable(
            [_limit(each, field) for each in config.spec["root"].get("resourceSelector", ())], field
        )
    if sum(len(each.spec.encode()) * (1 + 2 * len(each.ordinals or ())) for each in shards) > MAX_SPECS_BYTES:
        raise Invalid(
            "its selectors are too long for so many replicas: list fewer namespaces, or use buckets"
        )
    return shards


def children_of(config: Config) -> list[Child]:
    root = config.spec["root"]
    if config.spec.get("limits"):
        raise Invalid("a root takes spec.root.resourceSelector in place of spec.limits")
    if root.get("disable"):
        return []
    auto, prefix = root.get("auto", {}), root.get("prefix") or config.name
    size, replicas = auto.get("shardingSize", 0), auto.get("everyShardReplicas", 0)
    if not 1 <= size <= BUCKETS or replicas < 1:
        raise Invalid(f"spec.root.auto needs shardingSize from 1 to {BUCKETS}, and everyShardReplicas from 1")
    if len(config.name) > MAX_NAME_CHARS or not is_subdomain(prefix) or len(prefix) > MAX_NAME_CHARS:
        raise Invalid(f"a root's name and prefix must be DNS names of at most {MAX_NAME_CHARS} characters")
    if any(config.spec.get("selector", {}).values()) and not root.get("targetStatefulSet"):
        raise Invalid("a root with spec.selector needs spec.root.targetStatefulSet")
    if (stateful_set := root.get("targetStatefulSet")) and not is_subdomain(stateful_set):
        raise Invalid(f"spec.root.targetStatefulSet: {quoted(stateful_set)} cannot be a StatefulSet's name")
    first, taken = _canary(root.get("canary", {}))
    if first + size * replicas > MAX_REPLICAS:
        raise Invalid(f"a root may have {MAX_REPLICAS} replicas at most")
    children = [_child(config, f"{prefix}-0-canary", range(first), [taken])] if taken else []
    left_out = [taken | {"operator": "NotIn"}] if taken else []
    for index in range(size):
        buckets = [str(bucket) for bucket in range(BUCKETS) if bucket * size // BUCKETS == index]
        own = {"key": BUCKET_LABEL, "operator": "In", "values": buckets}
        ordinals = range(first + index * replicas, first + (index + 1) * replicas)
        children.append(_child(config, f"{prefix}-{index + 1}-normal", ordinals, [own, *left_out]))
    return children


def root_hash(config: Config) -> str:
    return hashlib.sha256(orjson.dumps(config.spec["root"], option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def _canary(canary: Json) -> tuple[int, Json | None]:
    """Its replicas and one requirement, whose negation is then exactly what the others get."""
    replicas, namespaces = canary.get("replicas", 0), canary.get("inNamespaces", [])
    buckets, field = [str(bucket).strip() for bucket in canary.get("inShardHash", ())], "spec.root.canary"
    if replicas < 0 or (canary and "replicas" not in canary):
        raise Invalid(f"{field} needs replicas, from 0")
    if not replicas:
        return 0, None
    if wrong := [bucket for bucket in buckets if bucket not in map(str, range(BUCKETS))]:
        raise Invalid(f"{field}.inShardHash: {quoted(wrong[0])} is not a bucket from 0 to {BUCKETS - 1}")
    if wrong := [name for name in namespaces if not is_subdomain(name) or "." in name or len(name) > 63]:
        raise Invalid(f"{field}.inNamespaces: {quoted(wrong[0])} cannot be a namespace")
    if not namespaces:
        if not buckets:
            raise Invalid(f"{field} needs inNamespaces or inShardHash")
        return replicas, {"key": BUCKET_LABEL, "operator": "In", "values": sorted(set(buckets), key=int)}
    taken = sorted({name for name in namespaces if not buckets or str(slices.bucket_of(name)) in buckets})
    if not taken:
        raise Invalid(
            f"{field} takes what is in both of its lists, and no such namespace is in such a bucket"
        )
    return replicas, {"key": NAMESPACE_LABEL, "operator": "In", "values": taken}


def _child(config: Config, name: str, ordinals: range, requirements: list[Json]) -> Child:
    root = config.spec["root"]
    spec: Json = {field: config.spec[field] for field in ("controller", "webhook") if field in config.spec}
    if stateful_set := root.get("targetStatefulSet"):
        pods = {"key": POD_NAME_LABEL, "operator": "In", "values": [f"{stateful_set}-{n}" for n in ordinals]}
        spec["selector"] = _with(config.spec.get("selector", {}), [pods])
    spec["limits"] = [
        limit | {"selector": _with(limit.get("selector", {}), requirements)}
        for limit in root.get("resourceSelector") or [{}]
    ]
    return Child(name, spec, list(ordinals))


def _with(selector: Json, requirements: list[Json]) -> Json:
    return selector | {"matchExpressions": [*selector.get("matchExpressions", ()), *requirements]}


def _shard(config: Config, name: str, spec: Json, field: str, ordinals: list[int] | None) -> Shard:
    lock = spec.get("controller", {}).get("leaderElectionName")
    if lock is not None and not (is_subdomain(lock) and is_subdomain(shard_lock(lock, name))):
        raise Invalid("spec.controller.leaderElectionName must be a DNS name, also with the shard's after it")
    limits = [_limit(limit, field) for limit in spec["limits"]]
    named = Counter(
        ".".join(filter(None, (plural, group)))
        for limit in limits
        for related in limit.resources
        for group in related.api_groups
        for plural in related.resources
    )
    if twice := [resource for resource, count in named.items() if count > 1]:
        raise Invalid(f"{field} names {twice[0]} twice")
    if len(named) > MAX_RESOURCES:
        raise Invalid(f"{field} may name {MAX_RESOURCES} resources at most")
    if ordinals is None:
        _check_matchable(limits, field)
    return Shard(
        spec=slices.sealed(name, limits, lock),
        operator=f"lock {lock}" if lock else f"config {config.name}",
        pods=str(_selector(spec.get("selector", {}), "spec.selector")) or None,
        ordinals=ordinals,
    )


def _check_matchable(limits: list[Limit], field: str) -> None:
    if not all(example_in(Slice.of(Selector.parse(limit.selector).terms)) for limit in limits):
        raise Invalid(f"{field} has a selector that nothing can match; buckets are 0 to {BUCKETS - 1}")


def _limit(limit: Json, field: str) -> Limit:
    related = [RelatedResources.model_validate(each) for each in limit.get("relateResources", ())]
    for each in related:
        if not each.api_groups or not each.resources:
            raise Invalid(f'{field}: relateResources needs apiGroups and resources; the core group is ""')
        if wrong := [name for name in each.resources if not re.fullmatch(r"[a-z0-9-]+|\*", name)]:
            raise Invalid(f"{field}: {quoted(wrong[0])} must be a plural in lower case, such as deployments")
        if wrong := [name for name in each.api_groups if name not in ("", ANY) and not is_subdomain(name)]:
            raise Invalid(f"{field}: {quoted(wrong[0])} must be a group without a version, such as apps")
        if any(ANY in names and len(names) > 1 for names in (each.api_groups, each.resources)):
            raise Invalid(f"{field}: * must be the only entry of its list")
    return Limit(resources=related, selector=str(_selector(limit.get("selector", {}), field)))


def _selector(selector: Json, field: str) -> Selector:
    for each in selector.get("matchExpressions", ()):
        has_values = each["operator"] in ("In", "NotIn")
        if has_values != bool(each.get("values")):
            raise Invalid(f"{field}: {each['operator']} {'needs' if has_values else 'takes no'} values")
    terms = Selector.of(selector).terms
    try:
        for term in terms:
            check_key(term.key)
            for value in term.values or ():
                check_value(term.key, value)
    except ValueError as error:
        raise Invalid(f"{field}: {error}") from None
    return Selector(tuple(sorted(set(terms), key=str)))
