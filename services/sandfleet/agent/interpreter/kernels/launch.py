"""`python launch.py MODULE [ARGUMENT...]` runs a module of this folder, on any Python."""

import importlib.util
import sys
from pathlib import Path

PACKAGE = "sandfleet_kernels"
FOLDER = Path(__file__).parent


def command(python: str, module: str, *arguments: str) -> list[str]:
    return [python, "-Xfrozen_modules=off", str(FOLDER / "launch.py"), module, *arguments]


def main() -> None:
    # Or our modules would hide those of a cell that have the same names.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != FOLDER.resolve()]
    spec = importlib.util.spec_from_file_location(PACKAGE, FOLDER / "__init__.py")
    assert spec
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    importlib.import_module(f"{PACKAGE}.{sys.argv.pop(1)}").main()


if __name__ == "__main__":
    main()
