"""The clusters and namespaces that a caller may read, and how RBAC rules name them."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import orjson

from sandfleet.kube import Json
from sandfleet.messages.labels import is_dns_label, is_subdomain

GRANT_GROUP = "search.sandfleet.io"
GRANT_VERB = "list"
EVERY = "*"


class Place(NamedTuple):
    """Either part may be `EVERY`. Every namespace also takes in the objects that have none."""

    cluster: str
    namespace: str

    def attributes(self) -> Json:
        """For a SubjectAccessReview."""
        named = {} if self.namespace == EVERY else {"name": self.namespace}
        asked = {"verb": GRANT_VERB, "group": GRANT_GROUP, "resource": self.cluster}
        return {"resourceAttributes": asked | named}


def places_in(rules: Iterable[Json]) -> set[Place]:
    """A rule's resources are clusters, and its resource names are namespaces."""
    places = set()
    for rule in rules:
        if GRANT_GROUP in (rule.get("apiGroups") or ()) and {GRANT_VERB, EVERY} & set(rule["verbs"]):
            names = rule.get("resourceNames")
            # As in RBAC, a * among the names is no wildcard.
            namespaces = [name for name in names if is_dns_label(name)] if names else [EVERY]
            clusters = [name for name in rule.get("resources") or () if name == EVERY or is_subdomain(name)]
            places |= {Place(cluster, namespace) for cluster in clusters for namespace in namespaces}
    return places


class Grant:
    def __init__(self, places: Iterable[Place]) -> None:
        self.places = sorted(set(places))
        self.is_everything = Place(EVERY, EVERY) in self.places
        checksum = zlib.crc32(orjson.dumps([tuple(place) for place in self.places]))
        self.stamp = "" if self.is_everything else f"{checksum:010}"
        """Digits that differ between grants."""
        self._namespaces: dict[str, set[str]] = defaultdict(set)
        for cluster, namespace in self.places:
            self._namespaces[cluster].add(namespace)

    def namespaces_in(self, cluster: str) -> frozenset[str] | None:
        """None if it has the whole cluster."""
        found = frozenset((*self._namespaces.get(cluster, ()), *self._namespaces.get(EVERY, ())))
        return None if EVERY in found else found

    def reaches(self, cluster: str) -> bool:
        """Whether it has any part of the cluster."""
        return cluster in self._namespaces or EVERY in self._namespaces

    def covers(self, cluster: str, namespace: str) -> bool:
        return self.is_everything or any(
            not self._namespaces.get(each, set()).isdisjoint((namespace, EVERY)) for each in (cluster, EVERY)
        )


EVERYTHING = Grant([Place(EVERY, EVERY)])
