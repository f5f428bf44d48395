"""Every change to a seed's Sandboxes and pools, from etcd, which goes on while an API server is down."""

import base64
import json
import time

import aiohttp

from tests.chaos.evidence import PoolChange, SandboxChange

GROUP = "agents.kruise.io"
PREFIX = f"/registry/{GROUP}/"


async def record_history(http, etcd_url, cluster, namespace, evidence, watching):
    """Until cancelled. `watching` is set once nothing can be missed."""
    keys = {"key": _encoded(PREFIX), "range_end": _encoded(PREFIX[:-1] + "0")}
    latest, pending = {}, b""
    request = http.post(
        f"{etcd_url}/v3/watch", json={"create_request": keys}, timeout=aiohttp.ClientTimeout()
    )
    async with request as response:
        async for data in response.content.iter_any():
            *lines, pending = (pending + data).split(b"\n")
            for line in lines:
                watching.set()
                for event in json.loads(line)["result"].get("events", ()):
                    key = base64.b64decode(event["kv"]["key"]).decode()
                    kind, _, rest = key.removeprefix(PREFIX).partition("/")
                    if not rest.startswith(f"{namespace}/"):
                        continue
                    if is_deleted := event.get("type") == "DELETE":
                        obj = latest.pop(key)
                    else:
                        obj = latest[key] = json.loads(base64.b64decode(event["kv"]["value"]))
                    if kind == "sandboxes":
                        evidence.sandboxes.append(_sandbox_change(cluster, obj, is_deleted))
                    elif kind == "sandboxsets":
                        evidence.pools.append(_pool_change(cluster, obj))
    raise ConnectionError(f"the watch of {cluster}'s etcd ended")


def _sandbox_change(cluster, obj, is_deleted):
    metadata = obj["metadata"]
    labels, is_gone = metadata.get("labels", {}), is_deleted or "deletionTimestamp" in metadata
    pool, claim = labels.get(f"{GROUP}/sandbox-pool", ""), labels.get("sandfleet.io/claim")
    shutdown_at = obj["spec"].get("shutdownTime")
    return SandboxChange(time.monotonic(), cluster, metadata["name"], pool, claim, is_gone, shutdown_at)


def _pool_change(cluster, obj):
    conditions = obj.get("status", {}).get("conditions", ())
    reason = next((each["reason"] for each in conditions if each["type"] == "Ready"), "")
    return PoolChange(time.monotonic(), cluster, obj["metadata"]["name"], obj["spec"]["replicas"], reason)


def _encoded(text):
    return base64.b64encode(text.encode()).decode()
