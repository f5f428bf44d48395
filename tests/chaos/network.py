"""A sandbox whose network rules keep changing, and which tries its connections after each change."""

import asyncio
import contextlib
import itertools
import signal
import time
from dataclasses import replace

from sandfleet.client import SandfleetError
from sandfleet.devstack.addresses import MAX_MEMBERS, pod_network
from sandfleet.devstack.cluster import Cluster
from sandfleet.devstack.launch import programs_for_sandboxes
from sandfleet.devstack.parts import wait_until_ready
from sandfleet.devstack.processes import ProcessTable
from sandfleet.devstack.state import HUB, State
from sandfleet.devstack.which import which
from sandfleet.kube.resource import NAMESPACES, NODES, PODS
from tests.chaos.evidence import Dial, Fault, RulesUpdate
from tests.support.agent_pools import agent_spec
from tests.support.internet import ECHO_PORT, reached
from tests.support.nats_servers import free_ports
from tests.support.pod_processes import FIREWALL, find_pod_process

NODE = "process-node"
TAINT = {"key": NODE, "effect": "NoSchedule"}
PAUSE_SECONDS = 0.3
# The turn at which the sidecar is killed. Only once, since the node waits longer before each restart.
KILL_TURN = 3


async def start_process_node(stack, hub):
    """Beside the hub's simulated node, which enforces nothing. Only a Pod that asks for it gets there."""
    metadata = {"name": NODE, "labels": {NODE: "true"}}
    await hub.create(NODES, {"metadata": metadata, "spec": {"taints": [TAINT]}})
    processes, state = ProcessTable(stack.directory), State.load(stack.directory)
    state.programs |= {"bwrap": which("bwrap"), **programs_for_sandboxes(processes.log_path("fetch"), print)}
    (port, kubelet_port), part = free_ports(2), Cluster(stack.directory, state, HUB).node()
    changes = {"kind": "process", "name": NODE, "port": port, "network": pod_network(state.slot, MAX_MEMBERS)}
    changes["kubelet-port"] = kubelet_port
    command = [*part.command, *(f"--{option}={value}" for option, value in changes.items())]
    part = replace(part, name=NODE, command=command, port=port)
    part.spawn(processes)
    await asyncio.to_thread(wait_until_ready, [part], processes)


class RulesChanger:
    def __init__(self, world, internet, draw, evidence):
        self._world, self._draw, self._evidence = world, draw, evidence
        one, two = (internet.address(name) for name in ("one.test", "two.test"))
        self._targets = {
            one: {f"http://{one}:8000", f"udp://{one}:{ECHO_PORT}"},
            two: {f"http://{two}:8000"},
            "a.example.com": {"http://a.example.com"},
            "b.example.com": {"http://b.example.com", "dns://b.example.com"},
        }
        """By an entry of allowOut, what it opens."""

    async def __aenter__(self):
        world, spec = self._world, agent_spec(firewall={})
        spec["template"]["spec"] |= {"nodeSelector": {NODE: "true"}, "tolerations": [TAINT]}
        self._namespace = await world.new_namespace()  # Apart, since the other checks count sandboxes.
        await world.apply_pool(0, "rules", self._namespace, **spec)
        allowed = list(self._targets)[::2]
        with self._recording(allowed) as network:
            self._sandbox = await world.client.claim("rules", namespace=self._namespace, network=network)
        self._uid = (await world.kube.get(PODS, self._namespace, self._sandbox.name))["metadata"]["uid"]
        await self._dial()  # Before any fault, since a first contact is given only 5 s.
        return self

    async def __aexit__(self, *_):
        await self._world.kube.call("DELETE", NAMESPACES.path("", self._namespace))

    async def keep_changing(self, is_over):
        """It dials twice after each change, so that rules which come back late are seen too."""
        for turn in itertools.count():
            if is_over():
                return
            allowed = [entry for entry in self._targets if self._draw.random() < 0.5]
            with contextlib.suppress(SandfleetError), self._recording(allowed) as network:
                await self._sandbox.update_network(network)
            if turn == KILL_TURN:
                self._kill_firewall()
            for _ in range(2):
                with contextlib.suppress(SandfleetError):
                    await self._dial()
                await asyncio.sleep(PAUSE_SECONDS)

    @contextlib.contextmanager
    def _recording(self, allowed):
        opened = frozenset().union(*(self._targets[entry] for entry in allowed))
        self._evidence.updates.append(update := RulesUpdate(opened, time.monotonic()))
        try:
            yield {"allowInternetAccess": False, "allowOut": allowed}
        except SandfleetError as error:
            update.error = str(error)
            raise
        finally:
            update.ended_at = time.monotonic()

    async def _dial(self):
        began, tried = time.monotonic(), frozenset().union(*self._targets.values())
        answered = frozenset(await reached(self._sandbox, *tried))
        self._evidence.dials.append(Dial(began, time.monotonic(), tried, answered))

    def _kill_firewall(self):
        find_pod_process(self._uid, FIREWALL).send(signal.SIGKILL)
        now = time.monotonic()
        self._evidence.faults.append(Fault("kill-firewall", self._sandbox.name, now, now, now))
