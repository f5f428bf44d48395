"""Many members' API servers, simulated in one process. Each starts as a copy of one real member.

A request's bearer token is the name of its member. They list, watch, and write with preconditions, but
validate and default nothing. A new Pod runs at once.
"""

import asyncio
import contextlib
import itertools
import os
import secrets
import ssl
import sys
import time
import uuid
from collections import Counter, defaultdict
from pathlib import Path
from typing import NamedTuple

import orjson
import uvloop
from aiohttp import web

from sandfleet.devstack.node.simulated_status import next_status
from sandfleet.messages.base import format_time
from sandfleet.messages.labels import Selector
from sandfleet.resources.sandboxes.sandbox import sandbox_id
from sandfleet.runtime.http.hardening import raise_open_files_limit

ORIGINAL = "member-1"
MAX_MEMBERS, MAX_SANDBOXES = 150, 10_000
# Above any of the real member's, which the caches have seen.
FIRST_VERSION = 1_000_000
REQUESTS_PATH = "/requests"


def member_name(number):
    return f"member-{number}"


def reply(body, status=200):
    body = body if isinstance(body, bytes) else orjson.dumps(body)
    return web.Response(body=body, status=status, content_type="application/json")


def refusal(status, name):
    return reply(
        {"kind": "Status", "message": f"HTTP {status} for {name}", "details": {"name": name}}, status
    )


def merged(obj, patch):
    if not isinstance(patch, dict):
        return patch
    obj = obj if isinstance(obj, dict) else {}
    changed = obj | {key: merged(obj.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in changed.items() if value is not None}


def with_steps(obj, steps):
    """Of a JSON patch, which Sandfleet uses only to set fields."""
    for step in steps:
        *parents, last = (part.replace("~1", "/") for part in step["path"].split("/")[1:])
        place = obj
        for part in parents:
            place = place[int(part) if isinstance(place, list) else part]
        place[last] = step["value"]
    return obj


class Stored(NamedTuple):
    body: bytes
    labels: dict


class Member:
    def __init__(self, number, original, sandboxes):
        self._name, self._number, self._addresses = member_name(number), number, itertools.count(1)
        self._version = FIRST_VERSION
        self._objects, self._history = defaultdict(dict), defaultdict(list)
        self._changed = defaultdict(asyncio.Event)
        copied = orjson.loads(orjson.dumps(original).replace(ORIGINAL.encode(), self._name.encode()))
        [sandbox], [pod] = copied.pop("sandboxes"), copied.pop("pods")
        self._node = pod["spec"]["nodeName"]
        for plural, objects in copied.items():
            for obj in objects:
                self._put(plural, obj)
        for index in range(sandboxes):
            self._copy_sandbox(sandbox, pod, f"pool-{index:05}")

    def _new_address(self):
        """On loopback. Nothing dials it."""
        return "127.{}.{}.{}".format(100 + self._number, *divmod(next(self._addresses), 250))

    def _copy_sandbox(self, sandbox, pod, name):
        was, uid = sandbox["metadata"], str(uuid.uuid4())
        replacements = {
            was["name"]: name,
            was["uid"]: uid,
            sandbox_id(ORIGINAL, was["uid"]): sandbox_id(self._name, uid),
            pod["metadata"]["uid"]: str(uuid.uuid4()),
            f'"{pod["status"]["podIP"]}"': f'"{self._new_address()}"',
        }
        text = orjson.dumps([sandbox, pod]).decode()
        for old, new in replacements.items():
            text = text.replace(old, new)
        for plural, obj in zip(("sandboxes", "pods"), orjson.loads(text), strict=True):
            self._put(plural, obj)

    def _put(self, plural, obj):
        self._version += 1
        meta = obj["metadata"]
        meta["resourceVersion"] = str(self._version)
        # Copied, since orjson's own bytes keep a larger buffer.
        stored = Stored(bytes(memoryview(orjson.dumps(obj))), meta.get("labels") or {})
        self._objects[plural][meta.get("namespace", ""), meta["name"]] = stored
        return stored

    def _announce(self, plural, old, new):
        self._history[plural].append((self._version, old, new))
        self._changed.pop(plural, asyncio.Event()).set()

    def page(self, plural, namespace, query):
        selector, start = Selector.parse(query.get("labelSelector", "")), int(query.get("continue", 0))
        found = [
            each.body
            for key, each in self._objects[plural].items()
            if namespace in ("", key[0]) and selector.matches(each.labels)
        ]
        end = start + int(query.get("limit", len(found)))
        meta = {"resourceVersion": str(self._version), "continue": str(end) if end < len(found) else ""}
        return reply(
            b'{"kind":"List","metadata":%b,"items":[%b]}' % (orjson.dumps(meta), b",".join(found[start:end]))
        )

    async def watch(self, plural, request):
        selector, after = (
            Selector.parse(request.query.get("labelSelector", "")),
            int(request.query["resourceVersion"]),
        )
        response, history, seen = web.StreamResponse(), self._history[plural], 0
        with contextlib.suppress(TimeoutError, ConnectionError):
            await response.prepare(request)
            async with asyncio.timeout(int(request.query["timeoutSeconds"])):
                while True:
                    news, seen, changed = history[seen:], len(history), self._changed[plural]
                    for version, old, new in news:
                        was, is_now = (each and selector.matches(each.labels) for each in (old, new))
                        if version > after and (was or is_now):
                            type_ = b"MODIFIED" if was and is_now else b"ADDED" if is_now else b"DELETED"
                            await response.write(b'{"type":"%b","object":%b}\n' % (type_, (new or old).body))
                    await changed.wait()
        return response

    def answer(self, method, plural, namespace, name, body):
        if method == "POST":
            meta = body["metadata"]
            name = meta["name"] = meta.get("name") or meta["generateName"] + secrets.token_hex(3)
        old = self._objects[plural].get((namespace, name))
        if method == "POST":
            return refusal(409, name) if old else self._create(plural, namespace, body)
        if not old:
            return refusal(404, name)
        if method == "GET":
            return reply(old.body)
        before = orjson.loads(old.body)
        if method == "DELETE":
            last = self._put(plural, before)
            del self._objects[plural][namespace, name]
            self._announce(plural, last, None)
            return reply({"kind": "Status", "metadata": {}})
        obj = with_steps(orjson.loads(old.body), body) if isinstance(body, list) else merged(before, body)
        if obj["metadata"]["resourceVersion"] != before["metadata"]["resourceVersion"]:
            return refusal(409, name)
        if obj == before:
            return reply(old.body)
        if obj.get("spec") != before.get("spec"):
            obj["metadata"]["generation"] = before["metadata"].get("generation", 0) + 1
        new = self._put(plural, obj)
        self._announce(plural, old, new)
        return reply(new.body)

    def _create(self, plural, namespace, obj):
        obj["metadata"] |= {
            "uid": str(uuid.uuid4()),
            "creationTimestamp": format_time(time.time()),
            "generation": 1,
        }
        if plural == "pods":
            obj["spec"]["nodeName"] = self._node
            obj["status"] = next_status(obj | {"status": {}}, self._new_address())
        new = self._put(plural, obj)
        self._announce(plural, None, new)
        return reply(new.body, 201)


class Members:
    def __init__(self, original, count, sandboxes):
        self._documents = {path: orjson.dumps(body) for path, body in original["documents"].items()}
        self._members = {
            member_name(number): Member(number, original["objects"], sandboxes)
            for number in range(1, count + 1)
        }
        self._requests = Counter()

    async def __call__(self, request):
        if request.path == REQUESTS_PATH:
            return reply(self._requests)
        member = self._members[request.headers["Authorization"].removeprefix("Bearer ")]
        agent = request.headers["User-Agent"].removeprefix("sandfleet-")
        if request.path in self._documents:
            self._requests[f"{agent} {request.path}"] += 1
            return reply(self._documents[request.path])
        parts = request.path.split("/")[3 if request.path.startswith("/api/") else 4 :]
        namespace = ""
        if parts[0] == "namespaces" and len(parts) > 2:
            _, namespace, *parts = parts
        plural, name = parts[0], "".join(parts[1:2])
        verb = (
            "WATCH"
            if "watch" in request.query
            else "LIST"
            if request.method == "GET" and not name
            else request.method
        )
        self._requests[f"{agent} {verb}"] += 1
        if verb == "WATCH":
            return await member.watch(plural, request)
        if verb == "LIST":
            return member.page(plural, namespace, request.query)
        return member.answer(verb, plural, namespace, name, orjson.loads(await request.read() or b"{}"))


async def serve(original, count, sandboxes, certificate, key):
    """Prints its port, and serves until its input is closed."""
    raise_open_files_limit()
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    members = Members(orjson.loads(Path(original).read_bytes()), int(count), int(sandboxes))
    runner = web.ServerRunner(web.Server(members, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls, backlog=4096).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.to_thread(sys.stdin.read)
    os._exit(0)  # Ending a thousand watches in good order would only fill the terminal.


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
