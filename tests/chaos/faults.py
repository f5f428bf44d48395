"""Does each kind of harm, and undoes it."""

import asyncio
import contextlib
import os
import re
import signal
import time

from sandfleet.kube import KubeError
from sandfleet.kube.resource import LEASES
from sandfleet.resources.names import SYSTEM_NAMESPACE
from tests.chaos.checker import TAKEOVER_SECONDS
from tests.chaos.evidence import Fault
from tests.chaos.rig import replicas_of
from tests.support.waiting import eventually

RECOVERY_SECONDS = 180
WATCHERS_FROZEN_SECONDS = 22
MEMBER_FROZEN_SECONDS = 14
POLL_SECONDS = 0.25


async def inflict(rig, planned, evidence):
    is_service = planned.kind in ("kill", "freeze")
    leader = await _leader(rig, planned.target) if is_service else None
    target = (leader or replicas_of(planned.target)[planned.replica]) if is_service else planned.target
    await asyncio.sleep(planned.delay_seconds)
    fault = Fault(planned.kind, target, time.monotonic())
    evidence.faults.append(fault)
    async with HARMS[planned.kind](rig, fault):
        if leader:
            fault.takeover_seconds = await _takeover(rig, planned.target, fault)
        await asyncio.sleep(fault.began_at + planned.seconds - time.monotonic())
        fault.lifted_at = time.monotonic()
    if is_service:
        await eventually(lambda: _is_ready(rig, target), RECOVERY_SECONDS)
    fault.ended_at = time.monotonic()


async def _is_ready(rig, name):
    await asyncio.sleep(POLL_SECONDS)
    assert not (unready := await rig.unready([name])), unready
    return True


async def _leader(rig, service):
    with contextlib.suppress(KubeError):
        async for lease in rig.hub.items(LEASES, SYSTEM_NAMESPACE):
            holder = lease["spec"].get("holderIdentity", "").rpartition("_")[0]
            if holder in replicas_of(service):
                return holder
    return None


async def _takeover(rig, service, fault):
    while (seconds := time.monotonic() - fault.began_at) < TAKEOVER_SECONDS:
        if await _leader(rig, service) not in (None, fault.target):
            break
        await asyncio.sleep(POLL_SECONDS)
    return seconds


@contextlib.contextmanager
def _frozen(rig, *names):
    pids = [rig.stack.pid(name) for name in names]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        yield
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)


@contextlib.asynccontextmanager
async def _kill(rig, fault):
    os.kill(rig.stack.pid(fault.target), signal.SIGKILL)
    yield
    await rig.start(fault.target)


@contextlib.asynccontextmanager
async def _freeze(rig, fault):
    with _frozen(rig, fault.target):
        yield


@contextlib.asynccontextmanager
async def _freeze_watchers(rig, fault):
    with _frozen(rig, *replicas_of("watcher")):
        await asyncio.sleep(WATCHERS_FROZEN_SECONDS)
        pages = [(await rig.page(name, "/metrics"))[1] for name in replicas_of("pool-scaler")]
        fault.stale_in_metrics = bool(re.search(r"^sandfleet_cache_fresh\S* 0", "".join(pages), re.MULTILINE))
        yield


@contextlib.asynccontextmanager
async def _freeze_member(rig, fault):
    with _frozen(rig, fault.target):
        await asyncio.sleep(MEMBER_FROZEN_SECONDS)
        yield


@contextlib.asynccontextmanager
async def _kill_nats(rig, fault):
    server = rig.nats.servers[fault.target]
    server.kill()
    yield
    await eventually(server.start().is_listening)


@contextlib.asynccontextmanager
async def _wipe_nats(rig, _):
    rig.nats.wipe()
    yield
    await rig.nats.start()


@contextlib.asynccontextmanager
async def _restart_api(rig, fault):
    os.kill(rig.stack.pid(fault.target), signal.SIGKILL)
    yield
    await asyncio.to_thread(rig.stack.start, f"{fault.target}-apiserver")


@contextlib.asynccontextmanager
async def _stop_database(rig, fault):
    await asyncio.to_thread(rig.stack.stop, fault.target)
    yield
    await asyncio.to_thread(rig.stack.start, fault.target)


@contextlib.contextmanager
def _front_of(rig, fault):
    front = rig.fronts[fault.target]
    before = front.done.total()
    yield front
    fault.was_felt = front.done.total() > before


@contextlib.asynccontextmanager
async def _answer_410(rig, fault):
    with _front_of(rig, fault) as front:
        front.expire_watches()
        yield
        front.expire_watches()


def _switch(name):
    @contextlib.asynccontextmanager
    async def switched_on(rig, fault):
        with _front_of(rig, fault) as front:
            setattr(front, name, True)
            try:
                yield
            finally:
                setattr(front, name, False)

    return switched_on


HARMS = {
    "kill": _kill,
    "freeze": _freeze,
    "freeze-watchers": _freeze_watchers,
    "freeze-member": _freeze_member,
    "kill-nats": _kill_nats,
    "wipe-nats": _wipe_nats,
    "restart-api": _restart_api,
    "lose-replies": _switch("loses_replies"),
    "answer-429": _switch("throttles"),
    "answer-410": _answer_410,
    "stop-database": _stop_database,
}
