"""Turns the resource names that a person typed into `syncResources`, by what the member serves."""

import asyncio
from dataclasses import dataclass, field

from sandfleet.kube import Json, Kube, KubeError
from sandfleet.messages.labels import quoted
from sandfleet.resources.registration.errors import RegistrationError, suggestion

DEFAULT_RESOURCES = (
    "namespaces,nodes,pods,services,configmaps,persistentvolumeclaims,"
    "deployments.apps,replicasets.apps,statefulsets.apps,daemonsets.apps,jobs.batch,cronjobs.batch"
)
ANY = "*"
DISCOVERY_CALLS_AT_ONCE = 16


@dataclass(frozen=True)
class Served:
    """A resource that a member's API server offers."""

    group: str
    plural: str
    aliases: frozenset[str]
    can_be_watched: bool

    def __str__(self) -> str:
        return dotted(self.plural, self.group)


@dataclass
class Catalogue:
    """All resources that a member's API server offers."""

    resources: list[Served] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    """Why a group did not answer. An aggregated API that is down matters only to who asks for it."""


def dotted(resource: str, group: str) -> str:
    return f"{resource}.{group}" if group else resource


def names_in(entries: list[Json]) -> list[str]:
    return [dotted(resource, entry["group"]) for entry in entries for resource in entry["resources"]]


async def discover(kube: Kube) -> Catalogue:
    catalogue = Catalogue()
    turns = asyncio.Semaphore(DISCOVERY_CALLS_AT_ONCE)

    async def listed(group: str, version: str) -> list[Served]:
        try:
            async with turns:
                return _served(group, await kube.call("GET", f"/apis/{group}/{version}"))
        except KubeError as error:
            catalogue.failures[group] = str(error)
            return []

    core = _served("", await kube.call("GET", "/api/v1"))
    groups = (await kube.call("GET", "/apis"))["groups"]
    others = await asyncio.gather(*(listed(g["name"], v["version"]) for g in groups for v in g["versions"]))
    once_each = {str(served): served for version in (core, *others) for served in version}
    catalogue.resources = list(once_each.values())
    return catalogue


def resolve(entries: list[Json], catalogue: Catalogue) -> list[Json]:
    """The same entries with plural names, each under its real group."""
    by_group: dict[str, set[str]] = {}
    for entry in entries:
        for name in entry["resources"]:
            group, plural = _resolve_one(name, entry["group"], catalogue)
            by_group.setdefault(group, set()).add(plural)
    if ANY in by_group:
        by_group = {ANY: {ANY}}
    return [
        {"group": group, "resources": [ANY] if ANY in plurals else sorted(plurals)}
        for group, plurals in sorted(by_group.items())
    ]


def as_if_served(entries: list[Json], catalogue: Catalogue) -> Catalogue:
    """For a member that cannot be asked: the hub's catalogue, and other groups' resources as typed."""
    known = {ANY, *(served.group for served in catalogue.resources)}
    assumed = [
        Served(entry["group"], name, frozenset([name]), can_be_watched=True)
        for entry in entries
        if entry["group"] not in known
        for name in entry["resources"]
    ]
    return Catalogue([*catalogue.resources, *assumed])


def _resolve_one(name: str, group: str, catalogue: Catalogue) -> tuple[str, str]:
    typed = dotted(name, group)
    if group == ANY and name != ANY:
        raise RegistrationError(f"{quoted(typed)} must name its group; *.* is every resource of every group")
    if name == ANY and group in (ANY, *(served.group for served in catalogue.resources)):
        return group, ANY
    named = [served for served in catalogue.resources if name in served.aliases]
    # As for kubectl, a name without a group is the core group's if that has it, and else any group's.
    found = [served for served in named if served.group == group] or ([] if group else named)
    if not found and group in catalogue.failures:
        raise RegistrationError(f"the member cannot say what {group} has: {catalogue.failures[group]}")
    if not found:
        raise RegistrationError(f"the member has no resource {quoted(typed)}{_hint(name, group, catalogue)}")
    if len(found) > 1:
        raise RegistrationError(f"{quoted(typed)} could be {' or '.join(map(str, found))}; name its group")
    if not found[0].can_be_watched:
        raise RegistrationError(f"{found[0]} cannot be synced, because it cannot be listed and watched")
    return found[0].group, found[0].plural


def _hint(name: str, group: str, catalogue: Catalogue) -> str:
    known = {
        dotted(ANY if name == ANY else served.plural, served.group if group else "")
        for served in catalogue.resources
        if served.can_be_watched
    }
    return suggestion(dotted(name, group), known)


def _served(group: str, answer: Json) -> list[Served]:
    return [
        Served(
            group,
            entry["name"],
            frozenset(
                (
                    entry["name"],
                    entry.get("singularName") or entry["kind"].lower(),
                    *entry.get("shortNames", ()),
                )
            ),
            {"list", "watch"} <= set(entry.get("verbs") or ()),
        )
        for entry in answer.get("resources") or ()
        if "/" not in entry["name"]
    ]
