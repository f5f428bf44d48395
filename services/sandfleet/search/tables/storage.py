"""The columns of volumes, their claims and their classes."""

from dataclasses import replace

from sandfleet.kube import Json
from sandfleet.search.tables.column import AGE, NAME, UNSET, WIDE, Column, at, is_terminating, text

_ACCESS_MODES = {
    "ReadWriteOnce": "RWO",
    "ReadOnlyMany": "ROX",
    "ReadWriteMany": "RWX",
    "ReadWriteOncePod": "RWOP",
}
_BETA_CLASS = "volume.beta.kubernetes.io/storage-class"
_DEFAULT_MARKS = (
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
)


def _access_modes(path: str) -> Column:
    def read(obj: Json, _: float) -> str:
        return ",".join(short for mode, short in _ACCESS_MODES.items() if mode in at(obj, path, []))

    return Column("Access Modes", read)


def _once_bound(column: Column) -> Column:
    return replace(
        column, read=lambda claim, now: column.read(claim, now) if at(claim, "spec.volumeName") else ""
    )


def _storage_class(obj: Json, _: float) -> object:
    return at(obj, "metadata.annotations", {}).get(_BETA_CLASS, at(obj, "spec.storageClassName", ""))


def _claim(volume: Json, _: float) -> str:
    claim = at(volume, "spec.claimRef")
    return f"{claim.get('namespace', '')}/{claim.get('name', '')}" if claim else ""


def _class_name(storage_class: Json, _: float) -> object:
    annotations = at(storage_class, "metadata.annotations", {})
    is_default = any(annotations.get(mark) == "true" for mark in _DEFAULT_MARKS)
    return storage_class["metadata"]["name"] + (" (default)" if is_default else "")


_STATUS = Column("Status", lambda obj, _: "Terminating" if is_terminating(obj) else at(obj, "status.phase"))
_CLASSES = (
    Column("StorageClass", _storage_class),
    text("VolumeAttributesClass", "spec.volumeAttributesClassName", UNSET),
)
_VOLUME_MODE = text("VolumeMode", "spec.volumeMode", UNSET, WIDE)

VOLUME_CLAIM = (
    NAME,
    _STATUS,
    text("Volume", "spec.volumeName"),
    _once_bound(text("Capacity", "status.capacity.storage", "0")),
    _once_bound(_access_modes("status.accessModes")),
    *_CLASSES,
    AGE,
    _VOLUME_MODE,
)
VOLUME = (
    NAME,
    text("Capacity", "spec.capacity.storage"),
    _access_modes("spec.accessModes"),
    text("Reclaim Policy", "spec.persistentVolumeReclaimPolicy"),
    _STATUS,
    Column("Claim", _claim),
    *_CLASSES,
    text("Reason", "status.reason"),
    AGE,
    _VOLUME_MODE,
)
STORAGE_CLASS = (
    replace(NAME, read=_class_name),
    text("Provisioner", "provisioner"),
    text("ReclaimPolicy", "reclaimPolicy", "Delete"),
    text("VolumeBindingMode", "volumeBindingMode", "Immediate"),
    Column("AllowVolumeExpansion", lambda obj, _: at(obj, "allowVolumeExpansion", False), type="boolean"),
    AGE,
)
