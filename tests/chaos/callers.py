"""Those who claim, use and release sandboxes, and what they are told."""

import asyncio
import contextlib
import itertools
import json
import time

import aiohttp
import nats.errors

from sandfleet.client import SandfleetError
from tests.chaos.checker import CLAIM_SECONDS
from tests.chaos.evidence import Answer, Handed, Probe, Submission
from tests.chaos.rig import replicas_of

RELEASE_SECONDS = 180
TURN_SECONDS = 1.5
SENT_TWICE_SHARE = 0.15
MOST_HELD = 12
HELD_SHARE = 0.05
PROBE_SECONDS = 0.25
PORT = 8000


class Callers:
    def __init__(self, rig, world, draw, evidence, cleanup):
        self._world, self._draw, self._evidence, self._cleanup = world, draw, evidence, cleanup
        self._gateways = {name: rig.stack.gateway_url(name) for name in replicas_of("gateway")}
        self._numbers = itertools.count()
        self._answering = set()
        self.held = {}
        """By claim, the pool and the sandbox of those that are kept to the end."""
        self.served = 0
        self.is_over = False

    async def keep_claiming(self):
        await asyncio.sleep(self._draw.uniform(0, TURN_SECONDS))
        while not self.is_over:
            began, claim = time.monotonic(), f"c{next(self._numbers)}"
            pool = self._draw.choice(("spread", "spread", "rolling"))
            copies = 2 if self._draw.random() < SENT_TWICE_SHARE else 1
            results = await asyncio.gather(*(self.claim(pool, claim) for _ in range(copies)))
            sandbox = next(filter(None, results), None)
            self.served += bool(sandbox)
            await asyncio.sleep(began + TURN_SECONDS - time.monotonic())
            if sandbox and len(self.held) < MOST_HELD and self._draw.random() < HELD_SHARE:
                await self.hold(pool, claim, sandbox)
            elif sandbox:
                await self._release(claim, sandbox)

    async def claim(self, pool, claim):
        answer = Answer(claim, time.monotonic(), is_of_held=claim in self.held)
        self._evidence.answers.append(answer)
        try:
            sandbox = await self._world.client.claim(
                pool, namespace=self._world.namespace, id=claim, timeout_seconds=CLAIM_SECONDS
            )
        except SandfleetError as error:
            answer.error = str(error)
            return None
        else:
            answer.sandbox = Handed(sandbox.id, sandbox.cluster, sandbox.name, sandbox.token, sandbox.ip)
            return sandbox
        finally:
            answer.ended_at = time.monotonic()

    async def _release(self, claim, sandbox):
        self._evidence.released_at[claim] = began = time.monotonic()
        while time.monotonic() < began + RELEASE_SECONDS:
            try:
                await sandbox.release()
            except SandfleetError as error:
                if not error.retryable:
                    return
                await asyncio.sleep(1)
            else:
                return

    async def hold(self, pool, claim, sandbox):
        """The simulated node runs nothing, so this answers at the pod's address."""

        async def answer(reader, writer):
            with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
                await reader.readuntil(b"\r\n\r\n")
                head = f"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {len(sandbox.id)}\r\n\r\n"
                writer.write((head + sandbox.id).encode())

        if sandbox.id not in self._answering:  # Handed out twice, which is for the checker to report.
            self._answering.add(sandbox.id)
            self._cleanup.callback((await asyncio.start_server(answer, sandbox.ip, PORT)).close)
        self.held[claim] = pool, sandbox

    async def keep_probing(self, gateway):
        while not self.is_over:
            await asyncio.sleep(PROBE_SECONDS)
            if self.held:
                _, sandbox = self._draw.choice(list(self.held.values()))
                began, problem = time.monotonic(), await self.probe(gateway, sandbox)
                self._evidence.probes.append(Probe(began, time.monotonic(), gateway, sandbox.name, problem))

    async def probe(self, gateway, sandbox):
        """What went wrong, if anything."""
        headers = sandbox.headers | {"E2b-Sandbox-Id": sandbox.id, "E2b-Sandbox-Port": str(PORT)}
        try:
            async with self._world.http.get(self._gateways[gateway], headers=headers) as response:
                text = await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            return repr(error)
        return "" if text == sandbox.id else f"{response.status} {text}"

    async def keep_submitting(self):
        """Through a bare client, which never sends anything again. Each has an owner of its own."""
        for number in itertools.count():
            if self.is_over:
                return
            owner = f"{self._world.owner}-{number}"
            body = b"unreadable" if number % 2 else self._world.claim_body("bare", pool="empty", wait=False)
            submission = Submission(owner, time.monotonic())
            with contextlib.suppress(nats.errors.Error):
                await self._world.nats.jetstream().publish(
                    f"sandfleet.claims.submit.{owner}", body, timeout=5
                )
                self._evidence.submissions.append(submission)
            await asyncio.sleep(1)

    async def look_for_outcomes(self):
        for each in self._evidence.submissions:
            for stream, subject in (
                ("RESULTS", f"sandfleet.claims.result.{each.name}.bare"),
                ("EVENTS", f"sandfleet.events.{each.name}.claimer.claim_rejected"),
            ):
                if not each.has_outcome:
                    request = json.dumps({"last_by_subj": subject}).encode()
                    with contextlib.suppress(nats.errors.Error):
                        api = f"$JS.API.STREAM.MSG.GET.SANDFLEET_{stream}"
                        reply = await self._world.nats.request(api, request, 5)
                        each.has_outcome = "message" in json.loads(reply.data)
