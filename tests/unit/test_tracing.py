import subprocess
import sys
from types import SimpleNamespace

import pytest

from sandfleet import tracing
from sandfleet.claimer.sharding.shards import TO, Shards, Stage
from sandfleet.resources.names import TRACE_ANNOTATION
from sandfleet.resources.sandboxes.traces import TRACED_SECONDS, trace_of, with_trace
from sandfleet.tracing.variables import wanted_exporters

ENDPOINT = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:4318"}
PARENT = f"00-{'ab' * 16}-{'cd' * 8}-01"


@pytest.mark.parametrize(
    ("variables", "exporters"),
    [
        ({}, []),
        ({"OTEL_SERVICE_NAME": "mine", "OTEL_EXPORTER_OTLP_ENDPOINT": ""}, []),
        (ENDPOINT, ["otlp_proto_http"]),
        ({"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": "http://127.0.0.1:4318/v1/traces"}, ["otlp_proto_http"]),
        (ENDPOINT | {"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, ["otlp_proto_grpc"]),
        (ENDPOINT | {"OTEL_TRACES_EXPORTER": "none"}, []),
        (ENDPOINT | {"OTEL_SDK_DISABLED": "TRUE"}, []),
        ({"OTEL_TRACES_EXPORTER": "console, OTLP"}, ["console", "otlp_proto_http"]),
    ],
)
def test_the_standard_variables_choose_the_exporters(variables, exporters):
    assert wanted_exporters(variables) == exporters


def test_with_tracing_off_nothing_is_imported_sent_or_written():
    program = """
import sys
from sandfleet import tracing
from sandfleet.resources.sandboxes.traces import with_trace
tracing.start_for_service("claimer")
with tracing.span("claim", sys.argv[1]):
    print(tracing.headers(), with_trace({}, None, 0), "opentelemetry" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", program, PARENT], env={}, text=True)
    assert printed == "None {} False\n"


@pytest.mark.parametrize("sent", [None, {"traceparent": "the caller's", "Sandfleet-Actor": "kept"}])
async def test_a_request_that_is_passed_to_another_shard_stays_in_its_trace(monkeypatch, sent):
    async def publish(subject, body, reply):
        assert subject.startswith(TO)
        shards._receive(SimpleNamespace(data=body, reply=reply))

    shards, received = Shards(SimpleNamespace(new_inbox=str, publish=publish), ""), []
    shards.on("resume", lambda message, _: received.append(message.headers))
    request = SimpleNamespace(subject="resume", reply="inbox", data=b"{}", headers=sent)

    await shards.pass_on("", "resume", request, Stage.PLACED, print)
    monkeypatch.setattr(tracing, "headers", lambda: {"traceparent": PARENT})
    await shards.pass_on("", "resume", request, Stage.PLACED, print)

    assert received == [sent, (sent or {}) | {"traceparent": PARENT}]


def test_a_sandbox_is_in_a_requests_trace_until_its_spec_changes_or_time_passes(monkeypatch):
    monkeypatch.setattr(tracing, "traceparent", lambda: PARENT)
    patch = {"spec": {"paused": False}, "metadata": {"annotations": {"kept": "yes"}}}
    annotations = with_trace(patch, SimpleNamespace(generation=3), 1000)["metadata"]["annotations"]
    assert annotations["kept"] == "yes"

    def found(generation, now, note=annotations[TRACE_ANNOTATION]):
        return trace_of(SimpleNamespace(generation=generation, trace=note), now)

    assert found(4, 1001) == PARENT
    assert found(5, 1001) is found(4, 1001 + TRACED_SECONDS) is found(4, 1001, "edited by hand") is None
