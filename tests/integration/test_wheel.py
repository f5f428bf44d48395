import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


@pytest.mark.system
def test_the_wheel_holds_the_console_with_its_libraries_licences(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        static = zipfile.Path(wheel, "sandfleet/console/static/")
        assert {"index.html", "app.js", "app.css"} <= {file.name for file in static.iterdir()}
        licences = (static / "licences.txt").read_text(encoding="utf-8")
        assert all(
            f"{name} " in licences for name in ("react-dom", "@mantine/core", "uplot", "variable/inter")
        )
        assert not [name for name in wheel.namelist() if "node_modules" in name]
