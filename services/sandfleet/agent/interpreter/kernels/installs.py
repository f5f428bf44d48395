"""Lets a running Python import what was installed since it started."""

import importlib
import site
from pathlib import Path


class Installs:
    """Python reads the user's own folder of packages, and each .pth file, only as it starts."""

    def __init__(self) -> None:
        self._seen = set(_sources())

    def notice(self, _: object) -> None:
        importlib.invalidate_caches()
        for path in [path for path in _sources() if path not in self._seen]:
            if path in self._seen:
                continue
            if path.suffix == ".pth":
                site.addpackage(str(path.parent), path.name, None)
            else:
                site.addsitedir(str(path))
                self._seen.update(path.glob("*.pth"))
            self._seen.add(path)


def _sources() -> list[Path]:
    names = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    folders = [folder for folder in map(Path, names) if folder.is_dir()]
    return [*folders, *(path for folder in folders for path in sorted(folder.glob("*.pth")))]
