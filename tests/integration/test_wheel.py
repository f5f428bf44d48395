import os
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.system
def test_the_sdist_makes_a_wheel_with_the_console_and_its_licences_without_node(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--directory", tmp_path, "--target"]
    subprocess.run([*build, "sdist"], cwd=REPOSITORY, check=True, capture_output=True)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if "node_modules" in name]
        sdist.extractall(tmp_path / "source", filter="data")
    # No program is found, and none could be fetched, since the cache cannot be made.
    bare = {"PATH": "", "SANDFLEET_CACHE_DIR": f"{os.devnull}/cache"}
    source = next((tmp_path / "source").iterdir())
    subprocess.run([*build, "wheel"], cwd=source, env=bare, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        static = zipfile.Path(wheel, "sandfleet/console/static/")
        assert {"index.html", "app.js", "app.css"} <= {file.name for file in static.iterdir()}
        licences = (static / "licences.txt").read_text(encoding="utf-8")
        assert all(
            f"{name} " in licences for name in ("react-dom", "@mantine/core", "uplot", "variable/inter")
        )
        assert not [name for name in wheel.namelist() if "node_modules" in name]
