"""The forms of a reply. Whole objects are spliced in as the JSON that was stored."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from sandfleet.inventory.model import ResourceType
from sandfleet.inventory.rows import dump, load
from sandfleet.kube import Json
from sandfleet.search.status import BadRequest, Refusal, quoted
from sandfleet.search.tables import collection_table, table_for

_META = {"apiVersion": "meta.k8s.io/v1"}


class Form(Enum):
    OBJECTS = "objects"
    METADATA = "metadata"
    TABLE = "table"


_FORM_OF_KIND = {
    "Table": Form.TABLE,
    "PartialObjectMetadata": Form.METADATA,
    "PartialObjectMetadataList": Form.METADATA,
}


def negotiate(accept: str) -> Form:
    for offer in (accept or "*/*").split(","):
        media, *rest = (part.strip() for part in offer.split(";"))
        wanted = dict(part.partition("=")[::2] for part in rest)
        if media in ("application/json", "application/*", "*/*"):
            if "as" not in wanted:
                return Form.OBJECTS
            if (wanted.get("g"), wanted.get("v")) == ("meta.k8s.io", "v1") and wanted["as"] in _FORM_OF_KIND:
                return _FORM_OF_KIND[wanted["as"]]
    raise Refusal(406, f"search answers in application/json, not {quoted(accept)}")


@dataclass(frozen=True)
class Renderer:
    form: Form
    include: str
    only_metadata: bool

    @classmethod
    def of(cls, accept: str, parameters: Mapping[str, str], *, only_metadata: bool) -> "Renderer":
        include = parameters.get("includeObject") or "Metadata"
        if include not in ("None", "Metadata", "Object"):
            raise BadRequest(f"includeObject must be None, Metadata or Object, not {quoted(include)}")
        if only_metadata and include == "Object":
            include = "Metadata"
        return cls(negotiate(accept), include, only_metadata)

    @property
    def parses(self) -> bool:
        return self.only_metadata or self.form is not Form.OBJECTS

    def one(self, type_: ResourceType, body: str) -> bytes:
        if self.form is Form.TABLE:
            return self._table(type_, [body], {})
        return self._item(body).encode()

    def changed(self, type_: ResourceType, obj: Json) -> bytes:
        """The object of a watch's event."""
        if self.form is not Form.TABLE:
            return dump(self._reduced(obj) if self.parses else obj)
        table = table_for(type_, [obj], include=self.include, now=time.time())
        return dump(table | {"metadata": {"resourceVersion": obj["metadata"]["resourceVersion"]}})

    def listing(self, type_: ResourceType, bodies: Sequence[str], paging: Json) -> bytes:
        if self.form is Form.TABLE:
            return self._table(type_, bodies, paging)
        head = {"apiVersion": type_.resource.api_version, "kind": f"{type_.kind}List"}
        if self.form is Form.METADATA:
            head = _META | {"kind": "PartialObjectMetadataList"}
        return self._with_items(head | {"metadata": paging}, bodies)

    def collection(self, head: Json, bodies: Sequence[str], paging: Json) -> bytes:
        if self.form is Form.TABLE:
            return self._table(None, bodies, paging)
        return self._with_items(head | paging, bodies)

    def _with_items(self, head: Json, bodies: Sequence[str]) -> bytes:
        items = ",".join(map(self._item, bodies) if self.parses else bodies)
        return b"".join((dump(head)[:-1], b',"items":[', items.encode(), b"]}"))

    def _item(self, body: str) -> str:
        return dump(self._reduced(load(body))).decode() if self.parses else body

    def _reduced(self, obj: Json) -> Json:
        reduced = {field: obj[field] for field in ("apiVersion", "kind", "metadata")}
        return reduced | _META | {"kind": "PartialObjectMetadata"} if self.form is Form.METADATA else reduced

    def _table(self, type_: ResourceType | None, bodies: Sequence[str], paging: Json) -> bytes:
        objects, now = [load(body) for body in bodies], time.time()
        if type_:
            table = table_for(type_, objects, include=self.include, now=now)
        else:
            table = collection_table(objects, include=self.include, now=now)
        return dump(table | {"metadata": paging})
