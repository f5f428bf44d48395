"""Builds images with buildah, offline, and loads them into containerd or pushes them."""

import json
from pathlib import Path

from tests.e2e.places import BIN, DEBIAN_ROOT, NODE_JS, OFFLINE, REPOSITORY, STATE, TOOLS
from tests.e2e.shell import run, step

BUILD_SECONDS = 1200
OURS = Path(__file__).with_name("dockerfiles")
POLICY = STATE / "policy.json"
BASE, NODE = "localhost/python:1", "localhost/node:1"
SERVICES, SANDBOX = "localhost/sandfleet:1", "localhost/sandfleet-sandbox:1"
INTERPRETER, INJECTOR = "localhost/sandfleet-interpreter:1", "localhost/sandfleet-injector:1"
BUSYBOX, DEBIAN, OPERATOR = "localhost/busybox:1", "localhost/debian:1", "localhost/operator:1"
FORKY, CRIU = "localhost/forky:1", "localhost/sandfleet-criu:1"
NATS, POSTGRES = "localhost/nats:1", "localhost/postgres:1"
SLIM, COMPANY = "localhost/slim:1", "localhost/private:1"
# In the order of building: each image's Dockerfile and arguments.
RECIPES = {
    "localhost/pause:1": (OURS / "pause.Dockerfile",),
    BUSYBOX: (OURS / "busybox.Dockerfile",),
    DEBIAN: (OURS / "debian.Dockerfile",),
    "localhost/shop:1": (OURS / "shop.Dockerfile", "EDITION=1"),
    "localhost/shop:2": (OURS / "shop.Dockerfile", "EDITION=2"),
    OPERATOR: (OURS / "operator.Dockerfile",),
    NATS: (OURS / "nats.Dockerfile",),
    POSTGRES: (OURS / "postgres.Dockerfile",),
    BASE: (OURS / "python.Dockerfile",),
    SLIM: (OURS / "slim.Dockerfile",),
    COMPANY: (OURS / "private.Dockerfile",),
    NODE: (OURS / "node.Dockerfile",),
    SERVICES: (REPOSITORY / "deploy/Dockerfile", f"BASE={BASE}"),
    **dict.fromkeys(
        (SANDBOX, INTERPRETER, INJECTOR),
        (REPOSITORY / "deploy/sandbox.Dockerfile", f"BASE={BASE}", f"NODE={NODE}"),
    ),
    FORKY: (OURS / "forky.Dockerfile",),
    CRIU: (REPOSITORY / "deploy/criu.Dockerfile", f"IMAGE={SANDBOX}", f"FORKY={FORKY}"),
}
TARGETS = {INTERPRETER: "interpreter", INJECTOR: "injector"}
ON_THE_NODE = [name for name in RECIPES if name not in (BASE, NODE, FORKY, SLIM, COMPANY)]


class Images:
    def __init__(self, layers):
        """`layers` is a folder in which they outlast the run, or None."""
        self._buildah = ["buildah", "--storage-driver=overlay", f"--root={layers or '/var/lib/layers'}"]
        self._keeps_layers = bool(layers)
        POLICY.write_text(json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))

    def build(self, name):
        dockerfile, *arguments = RECIPES[name]
        contexts = {"debian": DEBIAN_ROOT, "tools": TOOLS, "nodejs": NODE_JS}
        contexts |= {program: (BIN / program).resolve().parent for program in ("kubectl", "nats-server")}
        with step(f"Building {name}"):
            run(
                *(*self._buildah, "build", f"--signature-policy={POLICY}", "--pull-never", "--format=docker"),
                "--network=host",  # The namespace's.
                *(f"--layers={self._keeps_layers}", f"--volume={OFFLINE}:/offline:ro"),
                *(f"--build-context={key}={path}" for key, path in contexts.items()),
                *(f"--build-arg={argument}" for argument in arguments),
                *([f"--target={TARGETS[name]}"] if name in TARGETS else []),
                *(f"--file={dockerfile}", f"--tag={name}", OURS if dockerfile.parent == OURS else REPOSITORY),
                seconds=BUILD_SECONDS,
            )

    def push(self, name, destination, *options):
        push = (*self._buildah, "push", f"--signature-policy={POLICY}", *options)
        run(*push, name, destination, seconds=BUILD_SECONDS)

    def export(self, name):
        archive = STATE / "image.tar"
        archive.unlink(missing_ok=True)
        self.push(name, f"docker-archive:{archive}:{name}")
        return archive

    def load(self, name):
        load_archive(self.export(name))


def load_archive(archive):
    run("ctr", "--namespace=k8s.io", "images", "import", archive, seconds=BUILD_SECONDS)


def tag(name, other):
    run("ctr", "--namespace=k8s.io", "images", "tag", name, other)
