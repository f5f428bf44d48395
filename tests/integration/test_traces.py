"""Traces, as an OTLP endpoint receives them from the services and from a caller's own process."""

import asyncio
import json
import os
import sys
from collections import defaultdict

import pytest
from aiohttp import web
from e2b import AsyncSandbox
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.agent_pools import agent_spec
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

SERVICES = ("claimer", "pod-keeper", "snapshot-keeper", "template-builder", "e2b-api")
SECRET = "hunter2-of-the-traces"
CALLER = """
import json, sys
from sandfleet.client import Client, Run, SandfleetError

url, owner, namespace, secret = sys.argv[1:]
with Client(url, owner=owner) as client:
    steps = [Run(f"echo {secret} > ~/f")]
    client.templates.build("app", from_template="pool", steps=steps, namespace=namespace)
    sandbox = client.claim(template="app", namespace=namespace, env_vars={"KEY": secret})
    token = sandbox.token
    sandbox.pause(mode="files")
    sandbox.resume()
    try:
        client.claim("missing", namespace=namespace)
    except SandfleetError:
        pass

    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider

    trace.set_tracer_provider(TracerProvider())
    with trace.get_tracer("own").start_as_current_span("rollout") as own:
        sandbox.release()
    print(json.dumps({"token": token, "own": f"{own.context.trace_id:032x}"}))
"""


class Received:
    def __init__(self):
        self.raw = b""
        self.traces = defaultdict(list)

    async def receive(self, request):
        self.raw += (body := await request.read())
        for batch in ExportTraceServiceRequest.FromString(body).resource_spans:
            service = attributes(batch.resource)["service.name"].removeprefix("sandfleet-")
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                self.traces[span.trace_id.hex()].append((f"{service}: {span.name}", span))
        return web.Response(content_type="application/x-protobuf")

    def begun_by(self, name):
        return [
            spans
            for spans in self.traces.values()
            if any(each == name and not span.parent_span_id for each, span in spans)
        ]


def attributes(holder):
    return {each.key: each.value.string_value for each in holder.attributes}


def check_trace(spans, *wanted):
    """It has the wanted spans, and all of its spans hang on one."""
    assert set(wanted) <= {name for name, _ in spans}
    ids = {span.span_id for _, span in spans}
    assert len({span.parent_span_id for _, span in spans} - ids) == 1


@pytest.fixture
async def received(e2b_world):
    received, app = Received(), web.Application()
    app.router.add_post("/v1/traces", received.receive)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    received.variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{runner.addresses[0][1]}",
        "OTEL_BSP_SCHEDULE_DELAY": "100",
    }

    async def restart(name):
        await e2b_world.stop(name)
        e2b_world.restart_afterwards(name)
        await asyncio.to_thread(e2b_world.stack.start, name, received.variables)

    for name in SERVICES:
        await restart(name)
    yield received
    for name in SERVICES:  # While their last spans still have somewhere to go.
        await e2b_world.stop(name)
    await runner.cleanup()


async def test_a_claim_a_resume_and_a_build_are_each_one_trace_that_holds_no_secret(
    e2b_world, received, monkeypatch
):
    world = e2b_world
    await world.apply_pool(1, **agent_spec())
    with monkeypatch.context() as patched:
        for name, value in received.variables.items():
            patched.setenv(name, value)
        arguments = (world.stack.nats_url, world.owner, world.namespace, SECRET)
        caller = await asyncio.create_subprocess_exec(
            sys.executable, "-c", CALLER, *arguments, stdout=asyncio.subprocess.PIPE
        )
    told = json.loads((await caller.communicate())[0])
    e2b_trace = "ab" * 16
    await AsyncSandbox.create("pool", headers={"traceparent": f"00-{e2b_trace}-{'cd' * 8}-01"})
    body = json.dumps({"id": "bare", "pool": "pool", "namespace": world.namespace}).encode()
    await world.nats.request(f"sandfleet.api.claim.{world.owner}", body, 30, headers={"traceparent": "junk"})

    def check():
        [served, refused] = sorted(received.begun_by("client: claim"), key=len, reverse=True)
        claim = ("claimer: serve claim", "claimer: kubernetes PATCH", "claimer: agent /init")
        check_trace(served, *claim)
        failures = {name: attributes(span).get("error.type") for name, span in refused}
        assert failures["client: claim"] == failures["claimer: serve claim"] == "unknown_pool"
        [resume] = received.begun_by("client: resume")
        restore = ("claimer: restore", "snapshot-keeper: agent /restore")
        check_trace(resume, "claimer: kubernetes PATCH", "pod-keeper: reconcile", *restore)
        [build] = received.begun_by("client: build")
        check_trace(build, "template-builder: step", "template-builder: agent POST", "claimer: serve claim")
        check_trace(received.traces[told["own"]], "claimer: receive release", "claimer: kubernetes DELETE")
        check_trace(received.traces[e2b_trace], "e2b-api: e2b create", *claim)
        [bare] = received.begun_by("claimer: receive claim")
        check_trace(bare, *claim)
        return True

    await eventually(check)
    for secret in (SECRET, told["token"], os.environ["E2B_API_KEY"]):
        assert secret.encode() not in received.raw
