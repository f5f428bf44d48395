"""From what a PediaCluster asks for and what its member serves, to what is watched. Pure."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sandfleet.cluster_synchro.discovery import Discovery, Offer
from sandfleet.inventory.model import ResourceType
from sandfleet.kube import Json, Resource

DEFAULT_VERSIONS = 3


@dataclass(frozen=True)
class Wanted:
    """The resources that a PediaCluster asks to have synced."""

    entries: tuple[Json, ...] = ()
    all_custom: bool = False
    incomplete: bool = False
    """Part of the list is missing or was refused, so nothing is removed on its word."""

    def mentions(self, group: str) -> bool:
        named = (entry["group"].strip().lower() for entry in self.entries)
        return self.all_custom or self.incomplete or any(name in ("*", group) for name in named)


class Unmet(NamedTuple):
    """A wanted resource that cannot be synced, and why."""

    group: str
    name: str
    reason: str
    message: str


@dataclass
class Plan:
    """The resources to sync, and the wanted ones that cannot be."""

    types: dict[Resource, ResourceType] = field(default_factory=dict)
    unmet: list[Unmet] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    has_doubts: bool = False
    """Some type is kept that discovery does not show."""


def negotiate(wanted: Wanted, discovery: Discovery | None, known: Mapping[Resource, ResourceType]) -> Plan:
    """Whatever is `known` and left out of the plan is to be purged, so a doubt keeps it in."""
    if discovery is None:
        return Plan(dict(known))
    plan = Plan()
    for outcome in _outcomes(wanted, discovery):
        if not isinstance(outcome, Unmet):
            plan.types[outcome.resource] = outcome
        elif outcome not in plan.unmet:
            plan.unmet.append(outcome)
    for entry in wanted.entries:
        asked = set(entry.get("versions") or ()) - {"*"}
        built_in = {
            r.version for r, type_ in plan.types.items() if r.group == entry["group"] and not type_.custom
        }
        if built_in and asked - built_in:
            plan.ignored.append(f"versions of the built-in group '{entry['group']}'")
    for resource in known.keys() - plan.types.keys():
        is_unreadable = wanted.all_custom and discovery.definitions is None and known[resource].custom
        if wanted.mentions(resource.group) and discovery.may_be_hiding(resource):
            plan.types[resource], plan.has_doubts = known[resource], True
        elif (wanted.incomplete or is_unreadable) and (served := discovery.type_of(resource)):
            plan.types[resource] = served
    return plan


def _outcomes(wanted: Wanted, discovery: Discovery) -> Iterator[ResourceType | Unmet]:
    everything = [offer for offers in discovery.groups.values() for offer in offers.values()]
    if any(entry["group"].strip() == "*" for entry in wanted.entries):
        yield from (type_ for offer in everything for type_ in _versions(offer, ["*"]))
        return
    if wanted.all_custom and discovery.definitions is None:
        yield Unmet("*", "*", "Forbidden", "syncAllCustomResources needs the right to list CRDs")
    if wanted.all_custom:
        yield from (type_ for offer in everything if offer.has_crd for type_ in offer.versions)
    for entry in wanted.entries:
        group, versions = entry["group"].strip().lower(), entry.get("versions") or []
        for name in entry["resources"]:
            yield from _resolve(discovery, group, name.strip().lower(), versions)


def _resolve(
    discovery: Discovery, group: str, name: str, versions: list[str]
) -> Iterator[ResourceType | Unmet]:
    offers, shown = discovery.groups.get(group), f"{name}.{group}".removesuffix(".")
    if name == "*" and offers:
        types = [type_ for offer in offers.values() for type_ in _versions(offer, versions)]
        yield from types
        if not types:
            yield Unmet(group, name, "VersionNotServed", f"{shown} has nothing to watch in those versions")
        return
    offer = next((offer for offer in (offers or {}).values() if name in _names(offer)), None)
    if offer is None:
        yield Unmet(group, name, "ResourceNotFound", f"{shown} is not served{_hint(discovery, name)}")
    elif not offer.versions:
        yield Unmet(group, name, "NotWatchable", f"{shown} cannot be listed and watched")
    elif types := _versions(offer, versions):
        yield from types
    else:
        served = ", ".join(type_.resource.version for type_ in offer.versions)
        yield Unmet(group, name, "VersionNotServed", f"{shown} is served only in {served}")


def _versions(offer: Offer, asked: list[str]) -> list[ResourceType]:
    if not offer.versions or not offer.versions[0].custom:
        return offer.versions[:1]
    if not asked:
        return offer.versions[:DEFAULT_VERSIONS]
    return [type_ for type_ in offer.versions if "*" in asked or type_.resource.version in asked]


def _names(offer: Offer) -> set[str]:
    return {name for t in (*offer.versions, *offer.unwatchable) for name in (t.resource.plural, t.singular)}


def _hint(discovery: Discovery, name: str) -> str:
    spellings = {
        spelling: type_.resource
        for offers in reversed(discovery.groups.values())  # So that the core group wins.
        for offer in offers.values()
        for type_ in offer.versions[:1]
        for spelling in (type_.resource.plural, type_.singular, *type_.short_names)
    }
    near = [spellings[found] for found in difflib.get_close_matches(name, spellings, n=1, cutoff=0.8)]
    return "".join(f'; did you mean {r.plural} in group "{r.group}"?' for r in near)
