"""Enough of an object to tell whether it changed, and to write its tombstone."""

from typing import NewType

from sandfleet.kube import Json

# One string, because the watcher keeps one for every object, and a tuple would take four times the memory.
Identity = NewType("Identity", str)


def identity_of(obj: Json) -> Identity:
    meta = obj["metadata"]
    kind = (obj.get("apiVersion", ""), obj.get("kind", ""))
    # The name is last, since it alone may hold any character.
    return Identity(
        " ".join((*kind, meta["uid"], meta["resourceVersion"], meta.get("namespace", ""), meta["name"]))
    )


def as_object(identity: Identity) -> Json:
    api_version, kind, uid, version, namespace, name = identity.split(" ", 5)
    meta = {"name": name, "uid": uid, "resourceVersion": version} | (
        {"namespace": namespace} if namespace else {}
    )
    return {"apiVersion": api_version, "kind": kind, "metadata": meta}
