"""A bare agent whose "image" is a folder, and whose processes are those that it starts."""

import json
import time
from contextlib import ExitStack, aclosing

from sandfleet.envd import pod
from tests.support.agents import SIGNER, running_agent

# With no capability, as in a restricted Pod, whoever runs the tests.
UNPRIVILEGED = ("unshare", "--map-user=1000", "--map-group=1000")


class Box(ExitStack):
    """What `fill` names *.mount stands for a mount of an emptyDir."""

    def __init__(self, directory, fill=lambda root: None, launcher=(), env=None):
        super().__init__()
        self.directory, self._launcher, self._env = directory, launcher, env or {}
        self.root, self.marker, self.state = directory / "root", directory / "marker", directory / "state"
        self.home, self.tmp = self.root / "home", self.root / "tmp"
        for folder in (self.home, self.tmp, self.root / "etc"):
            folder.mkdir(parents=True)
        fill(self.root)
        _mark_after_all_else(self.marker)

    def __enter__(self):
        self.start()
        return self

    def start(self):
        scope = {
            "image": str(self.root),
            "marker": str(self.marker),
            "scratch": {
                "/tmp": str(self.tmp),
                **{path.name: str(path) for path in self.root.glob("*.mount")},
            },
            "state": str(self.state),
        }
        env = {
            "HOME": str(self.home),
            "SANDFLEET_AGENT_USER": "",
            "SANDFLEET_AGENT_SUDOERS_FILE": str(self.root / "etc/sudo-rule"),
            pod.SNAPSHOT_SCOPE_VARIABLE: json.dumps(scope),
            pod.VOLUMES_VARIABLE: str(self.home),
            pod.CSI_DIRECTORY_VARIABLE: str(self.root / "csi"),
            **self._env,
        }
        self.agent = self.enter_context(running_agent(self.directory, launcher=self._launcher, **env))

    async def save(self, *, volumes=True):
        async with self.agent.connect() as agent, aclosing(agent.save(SIGNER, volumes=volumes)) as pieces:
            return b"".join([piece async for piece in pieces])

    async def restore(self, snapshot):
        async def whole():
            yield snapshot

        async with self.agent.connect() as agent:
            await agent.restore(SIGNER, whole() if isinstance(snapshot, bytes) else snapshot)

    async def ready(self):
        """Until the agent has recorded its baseline, which a first save waits for."""
        await self.save(volumes=False)
        return self


def _mark_after_all_else(marker):
    """A ctime moves in ticks of the kernel's clock."""
    marker.touch()
    before = marker.stat().st_ctime_ns
    while marker.stat().st_ctime_ns <= before + 10**7:
        time.sleep(0.002)
        marker.touch()
