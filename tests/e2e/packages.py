"""HTTP servers of packages at the node's address, in place of the internet."""

import hashlib
import io
import json
import tarfile
import threading
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.e2e.isolate import NODE_IP
from tests.e2e.places import OFFLINE
from tests.e2e.shell import run

DOWNLOADS_PORT = 8000
"""The images in dockerfiles/ name it."""


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def _serving(folder, port=0):
    with ThreadingHTTPServer((NODE_IP, port), partial(_QuietHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{NODE_IP}:{server.server_port}"
        finally:
            server.shutdown()


def serving_downloads():
    """Debian's packages and the wheels that the run began by downloading."""
    return _serving(OFFLINE, DOWNLOADS_PORT)


@contextmanager
def serving_packages(folder):
    """Small ones of our own. Yields its URL. pip has /pip, npm has /npm, and apt has /apt."""
    with _serving(folder) as url:
        for name in ("pip", "npm", "apt"):
            (folder / name).mkdir()
        for name in ("by_user", "by_root"):
            _write_wheel(folder / "pip", name, "1", f"NAME = {name!r}")
        _write_wheel(folder / "pip", "aiohttp", "99", "raise ImportError('broken')")
        for name in ("here", "everywhere", "by-root"):
            _write_npm_package(folder / "npm", name, f"{url}/npm")
        _write_debian_package(folder / "apt")
        yield url


def _write_wheel(folder, name, version, code):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", code)
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


def _write_npm_package(folder, name, url):
    manifest = {"name": name, "version": "1.0.0", "bin": {f"say-{name}": "say.js"}}
    files = {
        "package.json": json.dumps(manifest),
        "index.js": f"module.exports = {name!r}",
        "say.js": "#!/usr/bin/env node\nconsole.log(require('.'))",
    }
    with tarfile.open(folder / f"{name}.tgz", "w:gz") as archive:
        for path, text in files.items():
            entry = tarfile.TarInfo(f"package/{path}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    versions = {"1.0.0": manifest | {"dist": {"tarball": f"{url}/{name}.tgz"}}}
    (folder / name).write_text(
        json.dumps({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions})
    )


def _write_debian_package(folder):
    """Like a server's, it adds an account and gives it a folder, which takes more ids than root's."""
    control = "Package: greeter\nVersion: 1\nArchitecture: all\nMaintainer: Nobody\nDescription: Greets\n"
    for path, text in {
        "DEBIAN/control": control,
        "DEBIAN/postinst": "#!/bin/sh -e\nuseradd --system greeter\ninstall -d -o greeter /var/lib/greeter\n",
        "usr/bin/greet": "#!/bin/sh\necho Hello from $(stat -c %U /var/lib/greeter)\n",
    }.items():
        file = folder / "source" / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755)
    run("dpkg-deb", "--build", folder / "source", folder / "greeter.deb")
    content = (folder / "greeter.deb").read_bytes()
    where = f"Filename: ./greeter.deb\nSize: {len(content)}\nSHA256: {hashlib.sha256(content).hexdigest()}\n"
    (folder / "Packages").write_text(control + where)
