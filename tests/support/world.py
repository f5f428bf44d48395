"""One test's handle on a running stack: a namespace and an owner of its own, and plain clients."""

import asyncio
import contextlib
import json
import os
import secrets
import signal
import sys
from collections import Counter
from pathlib import Path

import aiohttp
import nats
from prometheus_client.parser import text_string_to_metric_families

from sandfleet.bus import Bus, NatsSecurity, StreamReader
from sandfleet.client import AsyncClient
from sandfleet.client.observe import service_statuses
from sandfleet.kube import Kube, Resource
from sandfleet.kube.credentials import load_credentials
from sandfleet.kube.resource import NAMESPACES, PODS, VOLUME_CLAIMS
from sandfleet.resources.names import (
    ANNOUNCEMENTS,
    CHECKPOINTS,
    PEDIA_CLUSTERS,
    POOL_AUTOSCALERS,
    SANDBOX_CLAIMS,
    SANDBOX_OWNERS,
    SANDBOX_SETS,
    SANDBOX_TEMPLATES,
    SANDBOXES,
    TEMPLATE_BUILDS,
    TEMPLATES,
    TRAFFIC_POLICIES,
)
from sandfleet.resources.registration import wait_for_conditions
from sandfleet.resources.sandboxes.templates import fetch_template
from sandfleet.resources.schemas.sandbox_models import SandboxTemplateSpec
from sandfleet.runtime.discovery import service_names
from tests.support import fork_server
from tests.support.proxy import ApiProxy
from tests.support.waiting import eventually, eventually_equal, until_nats_has_read

SERVICE_ACCOUNTS = Resource("", "v1", "serviceaccounts")
SECRETS = Resource("", "v1", "secrets")
QUOTAS = Resource("", "v1", "resourcequotas")
# Each before what it would make again.
LEFTOVERS = (
    POOL_AUTOSCALERS,
    TEMPLATES,
    TEMPLATE_BUILDS,
    TRAFFIC_POLICIES,
    ANNOUNCEMENTS,
    SANDBOX_CLAIMS,
    SANDBOX_SETS,
    SANDBOX_TEMPLATES,
    SANDBOXES,
    PODS,
    VOLUME_CLAIMS,
    CHECKPOINTS,
)
CLAIM = "sandfleet.io/claim"
FLEET_MEMBERS = ("member-1", "member-2")
TEMPLATE_FORMS = ("inline", "ref")
TEMPLATE_FIELDS = {field.alias or name for name, field in SandboxTemplateSpec.model_fields.items()}


def template_form():
    form = os.environ.get("SANDFLEET_TEST_TEMPLATES") or "inline"
    assert form in TEMPLATE_FORMS, f"SANDFLEET_TEST_TEMPLATES must be one of {TEMPLATE_FORMS}"
    return form


def pod_template(**container):
    return {"spec": {"containers": [{"name": "main", "image": "example:1", **container}]}}


UNSCHEDULABLE = {"spec": pod_template()["spec"] | {"nodeSelector": {"no-such": "node"}}}
BAD_IMAGE = "registry.invalid/example:1"
UNPULLABLE = pod_template(image=BAD_IMAGE)

SERVING = pod_template(
    command=["python3", "-c", Path(__file__).with_name("sandbox_server.py").read_text()],
    readinessProbe={"tcpSocket": {"port": 8000}, "periodSeconds": 1},
)


def code(reply):
    return reply.get("error", {}).get("code")


def name_of(obj):
    return obj["metadata"]["name"]


def condition(obj, type_="Ready"):
    return next((c for c in obj.get("status", {}).get("conditions", []) if c["type"] == type_), {})


def is_ready(obj):
    return condition(obj).get("status") == "True"


def _is_extra(name):
    """A further replica, a connector, its server or the console, which shared stacks run only for a test."""
    return (
        name == "console"
        or "connector" in name
        or (name.rpartition("-")[2].isdecimal() and name not in FLEET_MEMBERS)
    )


async def _ignore(_):
    pass


class World:
    def __init__(self, stack, nats_server):
        self.stack = stack
        self._nats_server = nats_server
        self._cleanup = contextlib.AsyncExitStack()
        self._namespaces = []
        self._disturbed = {}
        self._was_restored = False
        self.owner = f"owner-{secrets.token_hex(3)}"

    async def __aenter__(self):
        enter = self._cleanup.enter_async_context
        self.kube = await enter(await Kube.connect(str(self.stack.kubeconfig)))
        self.http = await enter(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=60)))
        self.client = await enter(AsyncClient(self.stack.nats_url, owner=self.owner))
        self.bus = await Bus(self.stack.nats_url).connect("test")
        self._cleanup.push_async_callback(self.bus.close)
        self.nats = await nats.connect(
            [url.strip() for url in self.stack.nats_url.split(",")],
            max_reconnect_attempts=-1,
            reconnect_time_wait=0.1,
            error_cb=_ignore,
            **NatsSecurity().with_environment().connect_options(),
        )
        self._cleanup.push_async_callback(self.nats.close)
        self.namespace = await self.new_namespace()
        return self

    async def __aexit__(self, *_):
        try:
            await self.restore()
            for namespace in self._namespaces:
                for resource in LEFTOVERS:
                    await self._delete_all(resource, namespace)
            for owner in [each async for each in self.kube.items(SANDBOX_OWNERS)]:
                await self.delete_owner(owner["metadata"]["name"])
            if self._was_restored:
                await self.wait_until_settled()
        finally:
            await self.close()

    async def delete_owner(self, name):
        accepted = {"metadata": {"annotations": {"sandfleet.io/accept-default-policy": "true"}}}
        await self.kube.patch(SANDBOX_OWNERS, "", name, accepted)
        await self.kube.call("DELETE", SANDBOX_OWNERS.path("", name))

    async def _delete_all(self, resource, namespace=""):
        path, options = resource.path(namespace), {"gracePeriodSeconds": 0}
        await self.kube.call("DELETE", path, options, timeout=aiohttp.ClientTimeout(total=120))

    async def close(self):
        """Without tidying up, for a stack that is about to end."""
        await self._cleanup.aclose()

    # Kubernetes

    async def new_namespace(self, name=None):
        name = name or f"test-{secrets.token_hex(4)}"
        await self.kube.create(NAMESPACES, {"metadata": {"name": name}})
        await eventually(lambda: self.kube.get(SERVICE_ACCOUNTS, name, "default"))
        self._namespaces.append(name)
        return name

    async def apply(self, resource, kind, name, namespace=None, metadata=None, **fields):
        metadata = {"name": name, "namespace": namespace or self.namespace, **(metadata or {})}
        obj = {"apiVersion": resource.api_version, "kind": kind, "metadata": metadata, **fields}
        return await self.kube.apply(resource, obj)

    async def apply_pool(self, replicas, name="pool", namespace=None, **spec):
        """In the form `ref`, the template's fields go into a SandboxTemplate of the pool's name."""
        spec = {"replicas": replicas, "template": pod_template(), **spec}
        spec = {field: value for field, value in spec.items() if value is not None}
        if template_form() == "ref" and "template" in spec and "templateRef" not in spec:
            moved = {field: spec.pop(field) for field in TEMPLATE_FIELDS & spec.keys()}
            await self.apply(SANDBOX_TEMPLATES, "SandboxTemplate", name, namespace, spec=moved)
            spec["templateRef"] = {"name": name}
        return await self.apply(SANDBOX_SETS, "SandboxSet", name, namespace, spec=spec)

    async def full_pool(self, replicas, name="pool", namespace=None, **spec):
        await self.apply_pool(replicas, name, namespace, **spec)
        await self.wait_until_full(replicas, name, namespace)

        async def stock():
            pools = await self.client.pools(namespace or self.namespace)
            return [pool.available for pool in pools if pool.name == name]

        if "claimer" in self.stack.running():
            await eventually_equal(stock, [replicas])

    async def wait_until_full(self, replicas, name="pool", namespace=None):
        async def counts():
            pool = await self.pool(name, namespace)
            status = pool.get("status", {})
            is_current = status.get("observedGeneration") == pool["metadata"]["generation"]
            if "templateRef" in pool["spec"]:  # Editing a SandboxTemplate moves no pool's generation.
                template = await fetch_template(self.kube, pool["metadata"]["namespace"], pool["spec"])
                is_current &= status.get("updateRevision") == template.revision
            return is_current, status.get("replicas"), status.get("updatedAvailableReplicas")

        async def readiness():
            return [is_ready(each) for each in await self.warm_sandboxes(name, namespace)]

        await eventually_equal(counts, (True, replicas, replicas), 120)
        await eventually_equal(readiness, [True] * replicas)

    async def scale(self, replicas, name="pool"):
        await self.kube.patch(SANDBOX_SETS, self.namespace, name, {"spec": {"replicas": replicas}})

    async def pool(self, name="pool", namespace=None):
        return await self.kube.get(SANDBOX_SETS, namespace or self.namespace, name)

    async def wait_for_reason(self, reason, name="pool", *, saying=""):
        async def with_reason():
            ready = condition(await self.pool(name))
            assert ready.get("reason") == reason and saying in ready["message"], ready
            return ready

        return await eventually(with_reason)

    async def objects(self, resource, labels="", namespace=None):
        return [obj async for obj in self.kube.items(resource, namespace or self.namespace, labels=labels)]

    async def warm_sandboxes(self, pool="pool", namespace=None):
        labels = f"agents.kruise.io/sandbox-pool={pool},agents.kruise.io/sandbox-claimed=false"
        return await self.objects(SANDBOXES, labels, namespace)

    async def warm_names(self, pool="pool"):
        return {name_of(each) for each in await self.warm_sandboxes(pool)}

    async def locks(self):
        """Sandbox name to claim id, as Kubernetes has it."""
        return {
            name_of(obj): obj["metadata"]["labels"][CLAIM] for obj in await self.objects(SANDBOXES, CLAIM)
        }

    async def sandbox(self, name):
        return await self.kube.get(SANDBOXES, self.namespace, name)

    async def pod(self, name):
        return await self.kube.get(PODS, self.namespace, name)

    async def pod_of(self, sandbox):
        return await self.pod((await self.sandbox(sandbox))["status"].get("podName", sandbox))

    async def apply_owner(self, owner=None, **spec):
        """Returns once the claimer goes by it, which a namespace of its own shows."""
        owner, marker = owner or self.owner, f"marker-{secrets.token_hex(3)}"
        spec["namespaces"] = [*spec.get("namespaces", [self.namespace]), marker]
        obj = {"apiVersion": SANDBOX_OWNERS.api_version, "kind": "SandboxOwner", "metadata": {"name": owner}}
        await self.kube.apply(SANDBOX_OWNERS, obj | {"spec": spec})

        # NATS hands each request to a claimer of its choice.
        claimers = sum(name.startswith("claimer") for name in self.stack.running())

        async def is_known_to_every_claimer():
            for _ in range(1 if claimers == 1 else 20):
                reply = await self.ask("pools", {"namespace": "elsewhere"}, owner)
                assert marker in reply.get("error", {}).get("message", ""), reply
            return True

        await eventually(is_known_to_every_claimer)

    async def apply_quota(self, name, hard, namespace=None):
        """Returns once it has a status, without which the API server does not enforce it."""
        await self.apply(QUOTAS, "ResourceQuota", name, namespace, spec={"hard": hard})

        async def is_counted():
            quota = await self.kube.get(QUOTAS, namespace or self.namespace, name)
            return quota.get("status", {}).get("used", {}).keys() == hard.keys()

        await eventually(is_counted)

    async def wait_until_gone(self, resource, name):
        await eventually_equal(lambda: self.kube.get(resource, self.namespace, name), None)

    async def delete(self, resource, name, **options):
        await self.kube.call("DELETE", resource.path(self.namespace, name), options)

    async def set_pod_status(self, name, **status):
        await self.kube.patch(PODS, self.namespace, name, {"status": status}, subresource="status")

    async def api_writes(self):
        """Write requests so far, by resource."""
        writes = Counter()
        for (_, _, resource), count in (await self.api_writes_in_detail()).items():
            writes[resource] += count
        return writes

    async def api_writes_in_detail(self, cluster=None):
        """No-op and refused writes count too."""
        requests = await self.api_requests(cluster)
        return Counter({key: n for key, n in requests.items() if key[0] not in ("GET", "LIST", "WATCH")})

    async def api_requests(self, cluster=None):
        """By verb, group and resource, from the API server's metrics."""
        credentials = await load_credentials(str(self.stack.kubeconfig), cluster)
        headers = {"Authorization": credentials.authorization}
        async with self.http.get(
            f"{credentials.server}/metrics", headers=headers, ssl=credentials.tls
        ) as response:
            lines = [
                line
                for line in (await response.text()).splitlines()
                if line.startswith("apiserver_request_total")
            ]
        requests = Counter()
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                labels = sample.labels
                resource = "/".join(filter(None, (labels["resource"], labels["subresource"])))
                requests[labels["verb"], labels["group"], resource] += int(sample.value)
        return requests

    # NATS, through a bare client

    def claim_body(self, claim_id, **fields):
        return json.dumps({"id": claim_id, "pool": "pool", "namespace": self.namespace, **fields}).encode()

    async def ask(self, verb, body, owner=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        return json.loads(
            (await self.nats.request(f"sandfleet.api.{verb}.{owner or self.owner}", data, 90)).data
        )

    async def claim(self, claim_id, owner=None, **fields):
        return await self.ask("claim", self.claim_body(claim_id, **fields), owner)

    async def submit(self, body, owner=None):
        await self.nats.jetstream().publish(
            f"sandfleet.claims.submit.{owner or self.owner}", body, timeout=30
        )

    async def listen(self, subject):
        """A list that fills with the bodies published from now on."""
        bodies = []

        async def receive(message):
            bodies.append(json.loads(message.data))

        await self.nats.subscribe(subject, cb=receive)
        await until_nats_has_read(self.nats)
        return bodies

    async def results(self, owner=None):
        return await self.listen(f"sandfleet.claims.result.{owner or self.owner}.*")

    async def stored(self, stream, subject):
        deliveries = []
        async with StreamReader(self.bus, stream, subject, deliveries.append) as feed:
            await feed.catch_up()
        return deliveries

    async def events(self, kind="*", owner=None):
        stored = await self.stored("SANDFLEET_EVENTS", f"sandfleet.events.{owner or '*'}.*.{kind}")
        events = [json.loads(event.body)["data"] for event in stored]
        return [e for e in events if owner or e.get("namespace") in self._namespaces]

    async def some_events(self, kind, least=1):
        """An event is stored a moment after what it tells of."""

        async def enough():
            found = await self.events(kind)
            assert len(found) >= least, found
            return found

        return await eventually(enough)

    async def wait_until_waiting(self, count, name="pool"):
        async def waiting():
            return [pool.waiting for pool in await self.client.pools(self.namespace) if pool.name == name]

        await eventually_equal(waiting, [count])

    async def wait_for_step(self, claim_id, step, cause=""):
        async def explained():
            found = await self.ask("explain", {"claim": claim_id})
            assert (found.get("step"), cause in found.get("cause", "")) == (step, True), found
            return found

        return await eventually(explained)

    async def wait_for_state(self, sandbox_id, state, reason=None):
        async def in_state():
            found = (await self.ask("get", {"sandbox": sandbox_id})).get("sandbox", {})
            assert (found.get("state"), found.get("reason")) == (state, reason), found
            return found

        return await eventually(in_state)

    async def status(self, service):
        """Asks until a replica answers, which a busy one may not do within the second that it has."""

        async def answers():
            return [status for status in await service_statuses(self.bus) if status.service == service]

        return await eventually(answers)

    async def metric(self, service, name, **labels):
        async with self.http.get(f"{self.stack.health_url(service)}/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        samples = [
            s for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()
        ]
        return sum(sample.value for sample in samples) if samples else None

    async def is_ready(self, service):
        with contextlib.suppress(aiohttp.ClientError):
            async with self.http.get(f"{self.stack.health_url(service)}/readyz") as response:
                return response.ok

    async def fetch(self, sandbox, path="/"):
        """The status of a request through the gateway to a `SERVING` sandbox, and who answered."""
        async with self.http.get(sandbox.url_for(8000, path), headers=sandbox.headers) as response:
            return response.status, (await response.json()).get("ip")

    # Commands

    def command_env(self):
        return {**os.environ, **self.stack.env, "SANDFLEET_OWNER": self.owner}

    async def spawn(self, *command, **options):
        pipe = asyncio.subprocess.PIPE
        program = (sys.executable, "-m", "sandfleet.cli") if command[0] == "sandfleet" else (command[0],)
        process = await asyncio.create_subprocess_exec(
            *program, *command[1:], **{"stdout": pipe, "stderr": pipe, "env": self.command_env(), **options}
        )

        async def end():
            if process.returncode is None:
                process.kill()
            await process.communicate()

        self._cleanup.push_async_callback(end)
        return process

    async def run(self, *command, expect=0):
        """Standard output, and standard error too if it is expected to fail."""
        out, err = await self.outputs(*command, expect=expect)
        return out + err if expect else out

    async def run_until(self, holds, *command, expect=0):
        """For a command that shows what settles later, or that gives services only a second to answer."""

        async def shown():
            output = await self.run(*command, expect=expect)
            assert holds(output), output
            return output

        return await eventually(shown)

    async def outputs(self, *command, expect=0):
        """Standard output and standard error."""
        env = self.command_env()
        if command[0] == "sandfleet" and fork_server.can_fork(env):
            exit_code, *streams = await fork_server.run("sandfleet.cli", command[1:], env)
        else:
            process = await self.spawn(*command)
            streams, exit_code = await process.communicate(), process.returncode
        out, err = (stream.decode() for stream in streams)
        assert exit_code == expect, out + err
        return out, err

    # Faults. Everything is put back when the test ends.

    async def stop(self, name):
        self._disturbed.setdefault(name)
        if name == "nats":
            await asyncio.to_thread(self._nats_server.stop, self.stack)
        else:
            await asyncio.to_thread(self.stack.stop, name)

    async def start(self, name, wait=True, **settings):
        self._disturbed.setdefault(name)
        environment = {f"SANDFLEET_{key.upper()}": str(value) for key, value in settings.items()}
        if environment:
            self._disturbed[name] = "restart"
        return await asyncio.to_thread(self.stack.start, name, environment, wait)

    def restart_afterwards(self, name):
        self._disturbed[name] = "restart"

    async def restart(self, name, **settings):
        await self.stop(name)
        await self.start(name, **settings)

    async def start_nats(self, *, empty=False):
        await asyncio.to_thread(self._nats_server.start, self.stack, empty=empty)
        del self._disturbed["nats"]
        self._disturbed.setdefault("watcher")
        await eventually(lambda: self.nats.is_connected and self.bus.connected)

    async def wipe_nats(self):
        await self.stop("nats")
        await eventually(lambda: not self.nats.is_connected and not self.bus.connected)
        await self.start_nats(empty=True)

    def signal(self, name, number):
        self._disturbed.setdefault(name)
        os.kill(self.stack.pid(name), number)

    async def kill(self, name):
        self.signal(name, signal.SIGKILL)
        await eventually(lambda: name not in self.stack.running())

    async def start_behind_proxy(self, name, **settings):
        """(Re)start a service with a relay between it and the API server."""
        kubeconfig = Path(self.stack.service_env(name)["SANDFLEET_KUBECONFIG"])
        directory = self.stack.directory / "config" / f"proxy-{secrets.token_hex(3)}"
        directory.mkdir()
        proxy = await self._cleanup.enter_async_context(ApiProxy(kubeconfig, directory))
        await self.restart(name, kubeconfig=proxy.kubeconfig, **settings)
        return proxy

    async def wait_until_healthy(self):
        for service in self.stack.services:
            await eventually(lambda service=service: self.is_ready(service), 90)

    async def wait_until_settled(self):
        """A standby is ready too, so this also waits until the stack's own replica of each service leads."""

        async def is_active(service):
            async with self.http.get(f"{self.stack.health_url(service)}/metrics") as response:
                lines = (await response.text()).splitlines()
            assert "sandfleet_ready 1.0" in lines, f"{service} is not ready"
            assert "sandfleet_leader 0.0" not in lines, f"{service} does not lead"
            return True

        for service in self.stack.services:
            await eventually(lambda service=service: is_active(service), 90)

    async def restore(self):
        if not self._disturbed:
            return
        if "nats" in self._disturbed:
            await self.start_nats()
        replicas = {name for name in self._disturbed if _is_extra(name)}
        # All stop before any starts, so that none finds its Lease held by one that is about to go.
        stopping = [name for name, how in self._disturbed.items() if how or name in replicas]
        stopping = [name for name in stopping if name not in replicas or name in self.stack.running()]
        await asyncio.gather(*(asyncio.to_thread(self.stack.stop, name) for name in stopping))
        for name in self._disturbed:
            if name not in replicas:
                await asyncio.to_thread(self.stack.start, name, wait=name not in service_names())
        self._disturbed.clear()
        self._was_restored = True
        await self.wait_until_healthy()


class Fleet(World):
    """`members` maps each member cluster's name to its admin's `Kube`."""

    async def __aenter__(self):
        await super().__aenter__()
        kubeconfig, enter = str(self.stack.kubeconfig), self._cleanup.enter_async_context
        names = [name for name in FLEET_MEMBERS if (self.stack.directory / "clusters" / name).exists()]
        self.members = {name: await enter(await Kube.connect(kubeconfig, name)) for name in names}
        return self

    @contextlib.asynccontextmanager
    async def behind_connector(self, member):
        try:
            await asyncio.to_thread(self.stack.add_connector, member)
            await wait_for_conditions(self.kube, member, ["ConnectorLinked", "Ready"], 60)
            yield
        finally:
            await asyncio.to_thread(self.stack.remove_connector, member)
            await self.restore()
            await wait_for_conditions(self.kube, member, ["Ready", "ResourcesSynced"], 60)

    async def wait_until_settled(self):
        async def unready():
            clusters = [each async for each in self.kube.items(PEDIA_CLUSTERS)]
            return [each for each in clusters if name_of(each) in self.members and not is_ready(each)]

        await super().wait_until_settled()
        await eventually_equal(unready, [], 90)
