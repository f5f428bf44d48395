"""Commands in a sandbox, through the gateway that the faults kill and freeze."""

import asyncio
import contextlib
import itertools
import tempfile
from pathlib import Path

from sandfleet.agent.processes.table import SHARED_MEMORY
from sandfleet.client import SandfleetError
from sandfleet.envd import caller, pod
from sandfleet.kube.resource import NAMESPACES, PODS
from tests.chaos.evidence import CommandRun
from tests.support.agents import SIGNER, running_agent

LINES = 20
# Notes that it ran, and then echoes its input over two seconds.
SCRIPT = 'echo "$0" >> runs; while read -r line; do echo "$line"; sleep 0.1; done; exit 3'


class CommandRunner:
    """The simulated node runs nothing, so this starts a real agent at the address of a sandbox's Pod."""

    def __init__(self, world, evidence):
        self._world, self._evidence = world, evidence
        self._numbers = itertools.count()

    async def __aenter__(self):
        world = self._world
        async with contextlib.AsyncExitStack() as cleanup:
            namespace = await world.new_namespace()  # Apart, since the other checks count sandboxes.
            cleanup.push_async_callback(world.kube.call, "DELETE", NAMESPACES.path("", namespace))
            await world.full_pool(1, "commands", namespace, agent={})
            sandbox = await world.client.claim("commands", namespace=namespace, skip_init_runtime=True)
            uid = (await world.kube.get(PODS, namespace, sandbox.name))["metadata"]["uid"]
            settings = {
                pod.POD_UID_VARIABLE: uid,
                pod.HOST_VARIABLE: sandbox.ip,
                pod.PORT_VARIABLE: str(pod.AGENT_PORT),
            }
            directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            self._home = cleanup.enter_context(running_agent(directory, **settings)).home
            async with caller.connect(sandbox.ip, uid) as agent:
                await agent.init(SIGNER, {"sandboxId": sandbox.id, "accessToken": sandbox.token})
            await sandbox.run(["true"])  # Before any fault, since a first contact is given only 5 s.
            self._sandbox, self._cleanup = sandbox, cleanup.pop_all()
        return self

    async def __aexit__(self, *_):
        with contextlib.suppress(FileNotFoundError):
            self._evidence.commands_started = (self._home / "runs").read_text().split()
        for ids in self._home.glob(".sandfleet/command-ids-*"):
            (SHARED_MEMORY / ids.name).unlink(missing_ok=True)
        await self._cleanup.aclose()

    async def keep_running(self, is_over):
        """Every other command has an id, and is sent twice at once."""
        while not is_over():
            number = next(self._numbers)
            name = f"command-{number}"
            await asyncio.gather(*(self._run(name, id) for id in ([name, name] if number % 2 else [None])))

    async def _run(self, name, command_id):
        run = CommandRun(name, "".join(f"{name} {line}\n" for line in range(LINES)))
        self._evidence.commands.append(run)
        try:
            result = await self._sandbox.run(["sh", "-c", SCRIPT, name], id=command_id, stdin=run.input)
        except SandfleetError as error:
            run.error = str(error)
            await asyncio.sleep(1)
        else:
            run.output, run.exit_code = result.stdout, result.exit_code
