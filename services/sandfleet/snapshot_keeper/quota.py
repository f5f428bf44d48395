"""How many snapshots, and how many bytes of them, each owner may have."""

from collections.abc import Callable

from sandfleet.kube import Json
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.declared import Declared
from sandfleet.resources.keys.revocation import Revocations
from sandfleet.resources.sandboxes.checkpoint import Checkpoint, Phase
from sandfleet.runtime.caching.store import Store
from sandfleet.snapshot_keeper.settings import SnapshotKeeperSettings


def owner_named_by(policy: Declared) -> str:
    return str(policy.spec.get("owner", policy.key.name))


class Quota:
    """A save counts from when it is Creating, with the bytes that it has brought so far."""

    def __init__(
        self,
        settings: SnapshotKeeperSettings,
        owners: Store[Declared],
        checkpoints: Store[Checkpoint],
        now: Callable[[], float],
        is_referenced: Callable[[Checkpoint], bool],
    ) -> None:
        self._settings = settings
        self._now = now
        self._is_referenced = is_referenced
        self._policies = owners.index(owner_named_by)
        self._snapshots = checkpoints.index(lambda each: each.owner)

    def check_admitted(self, owner: str) -> None:
        if Revocations.read(self._policy(owner)).closed:
            raise SandfleetError(
                Code.FORBIDDEN, f"{owner} was removed; `sandfleet owners add` admits it again"
            )

    def check_room(self, owner: str, checkpoint: Checkpoint) -> None:
        self.check_admitted(owner)
        most = self._policy(owner).get("maxSnapshots", self._settings.default_max_snapshots)
        if not checkpoint.private and sum(not each.private for each in self._counted(owner)) >= most:
            problem = f"{owner} may have {most} snapshots (maxSnapshots), and has them: delete one"
            raise SandfleetError(Code.QUOTA_EXCEEDED, problem)

    def check_bytes(self, owner: str, uid: str, under_way: dict[str, int]) -> None:
        """`under_way` has the bytes of each running save by its UID, ahead of its status."""
        if under_way[uid] > (largest := self._settings.largest_snapshot_bytes):
            problem = f"the snapshot is over {largest} bytes, the most that one may have"
            raise SandfleetError(Code.QUOTA_EXCEEDED, problem, retryable=False)
        counted = self._counted(owner)
        if any(each.uid == uid and each.layer for each in counted):
            self._check_layer_bytes(owner, [each for each in counted if each.layer], under_way)
            return
        most = self._policy(owner).get("maxSnapshotBytes", self._settings.default_max_snapshot_bytes)
        # The saved state that a pause is about to replace does not count against it.
        pause_of = next((each.pause_of for each in counted if each.uid == uid), None)
        others = sum(
            under_way.get(each.uid, each.size_bytes)
            for each in counted
            if each.uid != uid and not each.layer and not (pause_of and each.pause_of == pause_of)
        )
        if others + under_way[uid] > most:
            raise SandfleetError(
                Code.QUOTA_EXCEEDED,
                f"{owner} may have {most} bytes of snapshots (maxSnapshotBytes), with its paused sandboxes. "
                f"Its others have {others}, and this one does not fit",
            )

    def layer_budget(self, owner: str) -> int:
        templates = self._policy(owner).get("templates", {})
        return int(templates.get("maxBytes", self._settings.default_max_template_bytes))

    def _check_layer_bytes(self, owner: str, layers: list[Checkpoint], under_way: dict[str, int]) -> None:
        """Layers that are only a cache do not count, since they are evicted to make room."""
        needed = (each for each in layers if each.uid in under_way or self._is_referenced(each))
        if sum(under_way.get(each.uid, each.size_bytes) for each in needed) > (
            most := self.layer_budget(owner)
        ):
            raise SandfleetError(
                Code.QUOTA_EXCEEDED,
                f"{owner}'s templates may have {most} bytes of files (templates.maxBytes), and these do not "
                "fit: delete a template",
                retryable=False,
            )

    def _counted(self, owner: str) -> list[Checkpoint]:
        stored = (each for each in self._snapshots[owner] if each.phase in (Phase.CREATING, Phase.SUCCEEDED))
        return [
            each
            for each in stored
            if not each.deleting or each.held_until > self._now() or self._is_referenced(each)
        ]

    def _policy(self, owner: str) -> Json:
        """Of several objects, the first by name counts, as for the claimer."""
        first = min(self._policies[owner], key=lambda each: each.key, default=None)
        return first.spec if first else {}
