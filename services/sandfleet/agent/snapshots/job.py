"""What the agent tells its worker about the sandbox."""

import os
from collections.abc import Sequence
from pathlib import Path

import orjson

from sandfleet.agent.files.drafts import DRAFT_PATTERN
from sandfleet.agent.settings import Settings
from sandfleet.agent.snapshots.baseline import RUNTIME_MARKER, folders_can_move, places_file
from sandfleet.agent.snapshots.layout import IMAGE, OVERLAY, SCRATCH, VOLUME, Layout, Tree
from sandfleet.agent.system.sudo import HELPERS as SUDO_HELPERS
from sandfleet.agent.system.trust import FOLDERS as AUTHORITY_FOLDERS

KERNEL_FOLDER_PATTERN = r"\.sandfleet-k[a-z0-9_]{8}"
COMMAND_IDS_PATTERN = "command-ids-[0-9a-f]{16}"
NO_SCOPE = "the agent was not told which files and processes are its sandbox's, as a pool with `agent` does"


class Job:
    def __init__(self, settings: Settings) -> None:
        self.move_to(settings)

    def move_to(self, settings: Settings) -> None:
        """Those of the Pod that the agent is in."""
        self._settings = settings
        self._scope = scope = settings.snapshot_scope or {"refusal": NO_SCOPE}
        self._image = scope.get("image", "")
        self.marker = scope.get("marker", RUNTIME_MARKER)
        self.processes = scope.get("processes", "descendants")
        self.restored_note = scope.get("restoredNote", "")
        self.refusal = scope.get("refusal", "")
        self.state = scope.get("state", f"/dev/shm/.sandfleet-snapshots-{settings.pod_uid}")

    @property
    def needs_baseline(self) -> bool:
        if self.refusal or not self._image or Path(places_file(self.state, self.marker)).exists():
            return False
        return folders_can_move(self._image)

    def layout(self) -> Layout:
        """As a pause's worker has it."""
        return Layout(self._trees(), *self._left_out(with_ids=True))

    def encoded(self, *, with_ids: bool = False, memory: Sequence[Tree] = ()) -> str:
        ignored, own_names, csi_directory = self._left_out(with_ids=with_ids)
        fields = {
            "trees": [list(tree) for tree in (*self._trees(), *memory)],
            "ignored": ignored,
            "ownNames": own_names,
            "csiDirectory": csi_directory,
            "agent": os.getpid(),
            "processes": self.processes,
            "marker": self.marker,
            "state": self.state,
        }
        return orjson.dumps(fields).decode()

    def _trees(self) -> list[Tree]:
        scope = self._scope
        trees = [Tree("/", self._image, IMAGE, "")] if self._image else []
        trees += [Tree(path, path, OVERLAY, layer) for path, layer in scope.get("overlays", {}).items()]
        trees += [Tree(name, path, SCRATCH, "") for name, path in scope.get("scratch", {}).items()]
        for path in map(str, self._settings.volumes):
            trees.append(Tree(path.removeprefix(self._image.rstrip("/")), path, VOLUME, ""))
        return trees

    def _left_out(self, *, with_ids: bool) -> tuple[list[str], str, str]:
        """Paths, a pattern for names, and the CSI directory."""
        folders = map(str, (SUDO_HELPERS, *AUTHORITY_FOLDERS))
        own = filter(None, [self.state, self._settings.sudoers_file, self.restored_note, *folders])
        paths = [*own, *self._scope.get("ignored", ())]
        names = [DRAFT_PATTERN, KERNEL_FOLDER_PATTERN, *([] if with_ids else [COMMAND_IDS_PATTERN])]
        csi = self._settings.csi_directory
        return paths, "|".join(names), str(Path(csi) if csi.startswith("/") else Path.home() / csi)
