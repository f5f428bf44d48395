"""An agent process on loopback, and the E2B SDKs pointed at it and at nothing else."""

import asyncio
import inspect
import json
import os
import pwd
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import aiohttp
from e2b import ConnectionConfig
from e2b_code_interpreter import AsyncSandbox, Sandbox
from packaging.version import Version

from sandfleet.envd import caller, frames, pod
from sandfleet.envd.signing import Signer
from sandfleet.resources.keys.signing import Keyring
from tests.support.waiting import MIN_POLL_SECONDS, eventually

HOST = "127.0.0.1"
POD_UID = "0b5c1c1e-pod"
KEYS = f"k1:{'a' * 32}"
SIGNER = Signer(Keyring(KEYS))
TOKEN, TRAFFIC_TOKEN, SECRET = "the-access-token", "the-traffic-token", "a value $(to) 'keep'"
INIT = {
    "sandboxId": "box",
    "accessToken": TOKEN,
    "trafficToken": TRAFFIC_TOKEN,
    "envVars": {"SECRET": SECRET},
}
OWN_NAME = pwd.getpwuid(os.geteuid()).pw_name
START_SECONDS = 60
SDKS = {"sync": Sandbox, "async": AsyncSandbox}

# The agent dies with the tests, and is given orphans as PID 1 is. Both settings outlast exec.
_LAUNCHER = """
import ctypes, os, signal, sys
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGTERM)
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
os.execv(sys.executable, [sys.executable, "-m", "sandfleet.agent", *sys.argv[1:]])
"""


class Agent:
    def __init__(self, directory, arguments, env, launcher=()):
        self.home, self._log = directory / "home", directory / "agent.log"
        self.home.mkdir(parents=True, exist_ok=True)
        settings = {
            "HOME": str(self.home),
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "SANDFLEET_AGENT_USER": OWN_NAME,  # The machine may have an account named `user`.
            pod.POD_UID_VARIABLE: POD_UID,
            pod.PUBLIC_KEYS_VARIABLE: SIGNER.public_keys,
            pod.HOST_VARIABLE: HOST,
            pod.PORT_VARIABLE: "0",
            pod.CSI_DIRECTORY_VARIABLE: "csi",
        }
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*launcher, sys.executable, "-c", _LAUNCHER, *arguments],
                env=settings | env,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_listening(self):
        deadline = time.monotonic() + START_SECONDS
        while not (found := [line for line in self.log.split("\n")[:-1] if '"Listening"' in line]):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log
            time.sleep(MIN_POLL_SECONDS)
        self.port = json.loads(found[0])["port"]
        self.url = f"http://{HOST}:{self.port}"

    def stop(self):
        self.process.terminate()
        try:
            return self.process.wait(START_SECONDS)
        finally:
            self.process.kill()

    def connect(self, pod_uid=POD_UID):
        return caller.connect(HOST, pod_uid, port=self.port)

    async def initialise(self):
        async with self.connect() as connection:
            await connection.init(SIGNER, INIT)

    def sdk(self, kind="async", token=TOKEN, traffic_token=TRAFFIC_TOKEN):
        config = ConnectionConfig(
            domain="localhost",
            debug=False,
            api_key="e2b_00",
            api_url=self.url,
            sandbox_url=self.url,
            extra_sandbox_headers={"X-Access-Token": token},
        )
        sandbox = SDKS[kind](
            sandbox_id="box",
            sandbox_domain="localhost",
            envd_version=Version(pod.ENVD_VERSION),
            envd_access_token=token,
            traffic_access_token=traffic_token,
            connection_config=config,
        )
        assert {sandbox.envd_api_url, sandbox.envd_direct_url, sandbox._jupyter_url} == {self.url}
        return sandbox

    def http(self, token=TOKEN):
        return aiohttp.ClientSession(self.url, headers={"X-Access-Token": token} if token else {})

    async def call(self, method, message):
        async with self.http() as http, http.post(f"/{method}", json=message) as answer:
            return answer.status, await answer.json()

    @asynccontextmanager
    async def stream(self, method, message, **headers):
        """Yields a function that reads the next frame."""
        body = message if isinstance(message, bytes) else frames.frame(message)
        headers["Content-Type"] = frames.STREAM_CONTENT_TYPE
        async with self.http() as http, http.post(f"/{method}", data=body, headers=headers) as answer:

            async def next_frame():
                _, length = frames.HEADER.unpack(await answer.content.readexactly(frames.HEADER.size))
                return json.loads(await answer.content.readexactly(length))

            yield next_frame

    def peak_mebibytes(self):
        return int(process_status(self.process.pid)["VmHWM"].split()[0]) / 1024

    def open_files(self):
        return len(list(Path(f"/proc/{self.process.pid}/fd").iterdir()))


@contextmanager
def running_agent(directory, *arguments, launcher=(), **env):
    agent = Agent(directory, arguments, env, launcher)
    try:
        agent.wait_listening()
        yield agent
    finally:
        agent.stop()
    for sign in ("Traceback", SECRET, TOKEN, TRAFFIC_TOKEN):
        assert sign not in agent.log, agent.log


@contextmanager
def initialised_agent(directory, *arguments, **env):
    with running_agent(directory, *arguments, **env) as agent:
        with ThreadPoolExecutor(1) as thread:  # The caller may or may not be in an event loop.
            thread.submit(asyncio.run, agent.initialise()).result()
        yield agent


async def done(result):
    """Lets one test drive both the sync and the async SDK."""
    return await result if inspect.isawaitable(result) else result


async def standstill(probe):
    """Waits until `probe` keeps giving the same true value."""
    seen = []

    def has_stopped():
        seen.append(probe())
        return seen[-1] and seen[-5:] == [seen[-1]] * 5

    await eventually(has_stopped)


def process_status(pid):
    """Empty once the process is reaped."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    except (FileNotFoundError, ProcessLookupError):
        return {}
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
