"""A plain client of one replica of search."""

import json
import ssl
from typing import NamedTuple

from yarl import URL

from sandfleet.kube import HUB
from sandfleet.kube.credentials import load_credentials

BASE = "/apis/clusterpedia.io/v1beta1"
FLEET = f"{BASE}/resources"


class Answer(NamedTuple):
    status: int
    body: dict
    warnings: list

    @property
    def keys(self):
        """cluster/name of each item."""
        assert self.status == 200, self.body
        found = [item["metadata"] for item in self.body["items"]]
        return [f"{m['annotations']['shadow.clusterpedia.io/cluster-name']}/{m['name']}" for m in found]


class Searcher:
    def __init__(self, world, replica):
        self.world = world
        env = world.stack.service_env(replica)
        self.server = f"https://{env['SANDFLEET_LISTEN']}"
        self.trust(env["SANDFLEET_TLS_CERT_FILE"])

    def trust(self, certificate):
        self._tls = ssl.create_default_context(cafile=certificate)

    async def ask(self, path, *, method="GET", headers=None, **parameters):
        """As the hub's admin, unless the headers say otherwise."""
        admin = (await load_credentials(str(self.world.stack.kubeconfig), HUB)).authorization
        url = URL(self.server + path, encoded=True)
        async with self.world.http.request(
            method,
            url.with_query(parameters) if parameters else url,
            headers={"Authorization": admin, **(headers or {})},
            ssl=self._tls,
        ) as response:
            body = json.loads(await response.read())
            assert response.ok or (body["kind"], body["code"]) == ("Status", response.status)
            return Answer(response.status, body, response.headers.getall("Warning", []))

    async def status(self, path, **options):
        return (await self.ask(path, **options)).status

    async def kubectl(self, *arguments, path=FLEET, expect=0):
        cache = self.world.stack.directory / "kubectl-cache" / self.world.namespace
        options = ("--context=search", f"--server={self.server}{path}", f"--cache-dir={cache}")
        return await self.world.run("kubectl", *options, *arguments, expect=expect)
