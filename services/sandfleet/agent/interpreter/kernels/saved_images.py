"""Makes a result of each image that a cell shows or saves to a file with Pillow, as the E2B SDKs expect."""

import functools
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

MAX_IMAGES_IN_CELL = 16


class SavedImages:
    """A finder on `sys.meta_path`, so that it costs nothing until Pillow is imported."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._shown = 0

    def begin_cell(self, _: object) -> None:
        self._shown = 0

    def find_spec(self, name: str, path: Sequence[str] | None, _: object = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == "PIL.Image" else None
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_watch(module: ModuleType) -> None:
            load(module)
            module.Image.save = self._watched(module.Image.save)
            # Pillow would rather start a desktop's viewer, if the image has one such as xdg-open.
            module.Image.show = lambda image, title=None: self._show(image)

        spec.loader.exec_module = load_and_watch
        return spec  # type: ignore[no-any-return]

    def _watched(self, save: Any) -> Any:
        @functools.wraps(save)
        def save_and_show(image: Any, fp: Any, *arguments: Any, **options: Any) -> None:
            save(image, fp, *arguments, **options)
            # Libraries save images too: matplotlib for each figure.
            is_from_cell = sys._getframe(1).f_globals is self._shell.user_global_ns
            if is_from_cell and isinstance(fp, str | os.PathLike) and self._shown < MAX_IMAGES_IN_CELL:
                self._shown += 1
                with suppress(Exception):  # The image is saved, which is what the cell asked for.
                    self._show(image)

        return save_and_show

    def _show(self, image: Any) -> None:
        self._shell.display_pub.publish(*self._shell.display_formatter.format(image))
