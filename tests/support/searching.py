"""A plain client of one replica of search."""

import asyncio
import contextlib
import json
import ssl
from typing import NamedTuple

from yarl import URL

from sandfleet.kube import HUB, Resource
from sandfleet.kube.credentials import load_credentials

BASE = "/apis/clusterpedia.io/v1beta1"
FLEET = f"{BASE}/resources"
CLUSTER_ROLES = Resource("rbac.authorization.k8s.io", "v1", "clusterroles")
PATIENCE_SECONDS = 60


def grant_rule(clusters, namespaces=()):
    rule = {"apiGroups": ["search.sandfleet.io"], "verbs": ["list"], "resources": clusters}
    return rule | {"resourceNames": list(namespaces)}


async def account_with(world, name, *rules, namespace=None):
    """The Authorization header of a new account, whose ClusterRole is `<the test's namespace>-<name>`."""
    accounts, role = Resource("", "v1", "serviceaccounts"), f"{world.namespace}-{name}"
    await world.apply(accounts, "ServiceAccount", name)
    await world.kube.create(CLUSTER_ROLES, {"metadata": {"name": role}, "rules": rules})
    binding = {
        "metadata": {"name": role, "namespace": namespace or ""},
        "roleRef": {"kind": "ClusterRole", "name": role},
        "subjects": [{"kind": "ServiceAccount", "namespace": world.namespace, "name": name}],
    }
    plural = "rolebindings" if namespace else "clusterrolebindings"
    await world.kube.create(Resource(CLUSTER_ROLES.group, "v1", plural), binding)
    minted = await world.kube.call("POST", accounts.path(world.namespace, name, "token"), {"spec": {}})
    return {"Authorization": f"Bearer {minted['status']['token']}"}


def key_of(obj):
    metadata = obj["metadata"]
    return f"{metadata['annotations']['shadow.clusterpedia.io/cluster-name']}/{metadata['name']}"


class OpenWatch:
    def __init__(self, response):
        self.response = response
        self.last = None
        """The object of the last event."""

    @property
    def version(self):
        return self.last["metadata"]["resourceVersion"]

    async def next(self, count=1):
        """Each as `ADDED cluster/name`, `BOOKMARK`, `ERROR 410` or `END`."""
        found = []
        async with asyncio.timeout(PATIENCE_SECONDS):
            for _ in range(count):
                if not (line := await self.response.content.readline()):
                    found.append("END")
                    continue
                event = json.loads(line)
                kind, self.last = event["type"], event["object"]
                about = (
                    "" if kind == "BOOKMARK" else self.last["code"] if kind == "ERROR" else key_of(self.last)
                )
                found.append(f"{kind} {about}".strip())
        return found


class Answer(NamedTuple):
    status: int
    body: dict
    warnings: list

    @property
    def keys(self):
        """cluster/name of each item."""
        assert self.status == 200, self.body
        return [key_of(item) for item in self.body["items"]]

    @property
    def version(self):
        return self.body["metadata"]["resourceVersion"]


class Searcher:
    def __init__(self, world, replica):
        self.world = world
        env = world.stack.service_env(replica)
        self.server = f"https://{env['SANDFLEET_LISTEN']}"
        self.trust(env["SANDFLEET_TLS_CERT_FILE"])

    def trust(self, certificate):
        self._tls = ssl.create_default_context(cafile=certificate)

    async def _request(self, method, path, headers, parameters):
        """As the hub's admin, unless the headers say otherwise."""
        admin = (await load_credentials(str(self.world.stack.kubeconfig), HUB)).authorization
        url = URL(self.server + path, encoded=True)
        return await self.world.http.request(
            method,
            url.with_query(parameters) if parameters else url,
            headers={"Authorization": admin, **(headers or {})},
            ssl=self._tls,
        )

    @contextlib.asynccontextmanager
    async def watch(self, path, *, headers=None, **parameters):
        async with await self._request("GET", path, headers, parameters | {"watch": "true"}) as response:
            assert response.status == 200, await response.text()
            yield OpenWatch(response)

    async def ask(self, path, *, method="GET", headers=None, **parameters):
        async with await self._request(method, path, headers, parameters) as response:
            body = json.loads(await response.read())
            assert response.ok or (body["kind"], body["code"]) == ("Status", response.status)
            return Answer(response.status, body, response.headers.getall("Warning", []))

    async def status(self, path, **options):
        return (await self.ask(path, **options)).status

    def kubectl_command(self, *arguments, path=FLEET):
        cache = self.world.stack.directory / "kubectl-cache" / self.world.namespace
        options = ("--context=search", f"--server={self.server}{path}", f"--cache-dir={cache}")
        return "kubectl", *options, *arguments

    async def kubectl(self, *arguments, path=FLEET, expect=0):
        return await self.world.run(*self.kubectl_command(*arguments, path=path), expect=expect)
