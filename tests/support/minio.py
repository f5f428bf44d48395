"""A real MinIO on loopback, with one bucket."""

import contextlib
import os
import secrets
import signal
import subprocess

import aiohttp
from obstore.store import S3Store

from sandfleet.devstack.which import which
from tests.support.nats_servers import free_ports
from tests.support.waiting import eventually

BUCKET = "snapshots"


class Minio:
    def __init__(self, process, endpoint, key, secret):
        self._process = process
        self.variables = {
            "AWS_ENDPOINT": endpoint,
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
            "SANDFLEET_SNAPSHOT_STORE": f"s3://{BUCKET}/fleet",
        }
        access = {"endpoint": endpoint, "access_key_id": key, "secret_access_key": secret}
        self.objects = S3Store(BUCKET, prefix="fleet", client_options={"allow_http": True}, **access)

    async def paths(self):
        return sorted(each["path"] for each in await self.objects.list().collect_async())

    @contextlib.contextmanager
    def frozen(self):
        """Holds every save and restore up in its middle."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)


@contextlib.asynccontextmanager
async def running_minio(directory):
    (directory / "data" / BUCKET).mkdir(parents=True)
    [port], key, secret = free_ports(1), secrets.token_hex(8), secrets.token_hex(16)
    env = {"PATH": os.environ["PATH"], "HOME": str(directory), "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    env |= {"MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret}
    command = [which("minio"), "server", "--address", f"127.0.0.1:{port}", directory / "data"]
    endpoint = f"http://127.0.0.1:{port}"

    async def is_ready():
        with contextlib.suppress(aiohttp.ClientError):
            async with aiohttp.request("GET", f"{endpoint}/minio/health/cluster") as response:
                return response.ok

    with (
        (directory / "minio.log").open("w") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
    ):
        try:
            await eventually(is_ready)
            yield Minio(process, endpoint, key, secret)
        finally:
            process.kill()
