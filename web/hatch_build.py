"""Has each build of the wheel or the sdist bundle the console first."""

import runpy
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_BUNDLER = runpy.run_path(str(Path(__file__).with_name("bundle.py")))


class BundleConsole(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if _BUNDLER["is_current"]() or _BUNDLER["has_node"]() else ["py-rattler>=0.30"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        _BUNDLER["bundle"]()
