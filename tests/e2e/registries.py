"""Two image registries on the node, which containerd takes for Docker Hub and for GitHub's."""

from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.e2e import images, node
from tests.e2e.isolate import NODE_IP
from tests.e2e.shell import run

USERNAME, PASSWORD = "reader", "open-sesame"
PASSWORD_BCRYPT = "$2a$04$sandfleetsandfleetsanOVteu0ktk/Ba6wgQqJCTNnD1RGC9zg.y"


@dataclass(frozen=True)
class Registry:
    stands_for: str
    port: int
    is_private: bool = False

    @property
    def address(self):
        return f"{NODE_IP}:{self.port}"

    def start(self):
        folder = Path("/var/lib/registries", self.stands_for)
        folder.mkdir(parents=True)
        config = {
            "version": 0.1,
            "storage": {"filesystem": {"rootdirectory": str(folder)}},
            "http": {"addr": self.address},
        }
        if self.is_private:
            (folder / "passwords").write_text(f"{USERNAME}:{PASSWORD_BCRYPT}\n")
            config["auth"] = {"htpasswd": {"realm": self.stands_for, "path": str(folder / "passwords")}}
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        node.start("docker-registry", "serve", folder / "config.yaml", label=self.stands_for)
        node.wait_for(lambda: run("busybox", "wget", "-S", "-O-", f"http://{self.address}/") == "")
        hosts = node.REGISTRY_HOSTS / self.stands_for
        hosts.mkdir(parents=True)
        (hosts / "hosts.toml").write_text(f'server = "http://{self.address}"\n')


PUBLIC, PRIVATE = Registry("docker.io", 5000), Registry("ghcr.io", 5001, is_private=True)
PRIVATE_IMAGE = "ghcr.io/company/private:1"
CONTENTS = {
    "docker.io/library/python:3.11-slim": images.SLIM,
    "docker.io/library/busybox:1": images.BUSYBOX,
    "docker.io/company/shop:1": "localhost/shop:1",
    PRIVATE_IMAGE: images.COMPANY,
}


def publish(builder, image, name):
    """`name` is the one that users pull, in full."""
    host, _, path = name.partition("/")
    [registry] = [each for each in (PUBLIC, PRIVATE) if each.stands_for == host]
    login = [f"--creds={USERNAME}:{PASSWORD}"] if registry.is_private else []
    builder.push(image, f"docker://{registry.address}/{path}", "--tls-verify=false", *login)
