"""The smallest packages that pip and npm install, made without a registry."""

import io
import json
import tarfile
import zipfile


def write_wheel(directory, name, version="99", module=""):
    """Its module has `WHERE`, and then `module`. Its command, of the same name, prints `WHERE`."""
    info = f"{name}-{version}.dist-info"
    files = {
        f"{name}.py": "WHERE = 'installed'\ndef main(): print(WHERE)\n" + module,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    path = directory / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in files.items():
            wheel.writestr(member, text)
    return path


def write_npm_package(directory, name):
    files = {
        "package.json": json.dumps({"name": name, "version": "1.0.0", "bin": "index.js"}),
        "index.js": "#!/usr/bin/env node\nconsole.log('installed')\n",
    }
    path = directory / f"{name}.tgz"
    with tarfile.open(path, "w:gz") as archive:
        for member, text in files.items():
            entry = tarfile.TarInfo(f"package/{member}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return path


# With these, neither asks a registry.
PIP_INSTALL = "pip install -q --isolated --no-index --disable-pip-version-check"
NPM_INSTALL = "npm install --silent --no-audit --no-fund --no-update-notifier"
