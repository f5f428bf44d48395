"""NATS servers of a test's own, and the keys and JWTs that they can be made to ask for."""

import base64
import binascii
import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import nkeys

from sandfleet.devstack.fetch import from_debian
from sandfleet.devstack.programs import FETCH_SECONDS, NATS, cache_directory
from sandfleet.devstack.state import locked
from sandfleet.devstack.which import which

# The server dies with the test's process, however that ends.
WITH_PARENT = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"


def free_ports(count):
    with contextlib.ExitStack() as probes:
        return [
            probes.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for _ in range(count)
        ]


class NatsServer:
    def __init__(self, directory, config, port=None, env=None, program=None):
        directory.mkdir(exist_ok=True)
        self.port = port or free_ports(1)[0]
        self.directory = directory
        self._env, self._program = env, program or which("nats-server")
        (directory / "nats.conf").write_text(f"listen: 127.0.0.1:{self.port}\n{config}")

    def start(self):
        command = [sys.executable, "-c", WITH_PARENT, self._program, "--config", "nats.conf"]
        with (self.directory / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.directory, stderr=log, env=self._env)
        return self

    def is_listening(self):
        assert self.process.poll() is None, (self.directory / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class NKey:
    def __init__(self, prefix):
        body = bytes([nkeys.PREFIX_BYTE_SEED | prefix >> 5, (prefix & 31) << 3]) + os.urandom(32)
        self.seed = (
            base64.b32encode(body + binascii.crc_hqx(body, 0).to_bytes(2, "little")).decode().rstrip("=")
        )
        self._pair = nkeys.from_seed(bytearray(self.seed.encode()))
        self.public = self._pair.public_key.decode()

    def issue(self, subject, kind, **claims):
        def encoded(data):
            return base64.urlsafe_b64encode(data).decode().rstrip("=")

        body = {
            "iss": self.public,
            "sub": subject.public,
            "iat": 1,
            "nats": {"type": kind, "version": 2, **claims},
        }
        head = {"typ": "JWT", "alg": "ed25519-nkey"}
        signed = ".".join(encoded(json.dumps(part).encode()) for part in (head, body))
        return f"{signed}.{encoded(self._pair.sign(signed.encode()))}"


def released_program():
    """Debian 12's NATS 2.9, on which the released local stack kept its streams."""
    package = dataclasses.replace(NATS, debian_suite="bookworm")
    cache = cache_directory()
    cache.mkdir(parents=True, exist_ok=True)
    with locked(cache, seconds=FETCH_SECONDS, busy=f"another process is still fetching into {cache}"):
        if not package.prefix(cache).exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                from_debian(package, Path(scratch, "prefix"), Path(scratch))
                Path(scratch, "prefix").rename(package.prefix(cache))
    return str(package.prefix(cache) / "bin" / "nats-server")
