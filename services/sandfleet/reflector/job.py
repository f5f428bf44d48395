from sandfleet.kube import Json, Key
from sandfleet.reflector.copying.contention import Contention
from sandfleet.reflector.copying.errors import Superseded
from sandfleet.reflector.copying.pair import ObjectPair
from sandfleet.reflector.copying.reporter import Reporter
from sandfleet.reflector.copying.writer import Writer
from sandfleet.reflector.model.kind_spec import KindSpec
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.fleet.origin import origin_of


class Job(ObjectPair):
    """What a `Kind` gets to reconcile one object: the source and its copy, a writer and a reporter."""

    def __init__(self, state: ReflectorState, kind: KindSpec, key: Key, contention: Contention) -> None:
        super().__init__(state, kind, key)
        self.report = Reporter(self)
        self.writer = Writer(self, self.report, contention)

    async def read_copy(self, source: Json) -> Json | None:
        """The copy of this very source, or None if its name is free. Deletes an earlier source's copy."""
        found = self.copies.get(self.copy_key)
        if found is None:
            return None
        if not self.is_ours(found.origin):
            await self.writer.raise_name_conflict()
        assert found.origin
        if found.origin.uid != source["metadata"]["uid"]:
            await self.confirm_source(source)
            await self.writer.delete(found, "its source was deleted and made again")
            raise Superseded
        present = await self.read(self.copies, found)
        if origin_of(found.key.cluster, present, self.state.hub_id) != found.origin:
            raise Superseded
        return present
