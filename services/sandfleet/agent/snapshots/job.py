"""What the agent tells its worker about the sandbox."""

import os
from pathlib import Path

import orjson

from sandfleet.agent.files.drafts import DRAFT_PATTERN
from sandfleet.agent.settings import Settings
from sandfleet.agent.snapshots.baseline import RUNTIME_MARKER, folders_can_move, places_file
from sandfleet.agent.snapshots.layout import IMAGE, OVERLAY, SCRATCH, VOLUME, Tree

KERNEL_FOLDER_PATTERN = r"\.sandfleet-k[a-z0-9_]{8}"
COMMAND_IDS_PATTERN = "command-ids-[0-9a-f]{16}"
NO_SCOPE = "the agent was not told which files and processes are its sandbox's, as a pool with `agent` does"


class Job:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._scope = scope = settings.snapshot_scope or {"refusal": NO_SCOPE}
        self._image = scope.get("image", "")
        self.marker = scope.get("marker", RUNTIME_MARKER)
        self.processes = scope.get("processes", "descendants")
        self.refusal = scope.get("refusal", "")
        self.state = scope.get("state", f"/dev/shm/.sandfleet-snapshots-{settings.pod_uid}")

    @property
    def needs_baseline(self) -> bool:
        if self.refusal or not self._image or Path(places_file(self.state, self.marker)).exists():
            return False
        return folders_can_move(self._image)

    def encoded(self, *, with_ids: bool = False) -> str:
        settings, scope = self._settings, self._scope
        trees = [Tree("/", self._image, IMAGE, "")] if self._image else []
        trees += [Tree(path, path, OVERLAY, layer) for path, layer in scope.get("overlays", {}).items()]
        trees += [Tree(name, path, SCRATCH, "") for name, path in scope.get("scratch", {}).items()]
        for path in map(str, settings.volumes):
            trees.append(Tree(path.removeprefix(self._image.rstrip("/")), path, VOLUME, ""))
        own = [self.state, *filter(None, [settings.sudoers_file])]
        own_names = [DRAFT_PATTERN, KERNEL_FOLDER_PATTERN, *([] if with_ids else [COMMAND_IDS_PATTERN])]
        csi = settings.csi_directory
        fields = {
            "trees": [list(tree) for tree in trees],
            "ignored": [*own, *scope.get("ignored", ())],
            "ownNames": "|".join(own_names),
            "csiDirectory": str(Path(csi) if csi.startswith("/") else Path.home() / csi),
            "agent": os.getpid(),
            "processes": self.processes,
            "marker": self.marker,
            "state": self.state,
        }
        return orjson.dumps(fields).decode()
