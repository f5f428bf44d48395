"""Runs the connector of a Deployment in a member as a kubelet would, but as a process on loopback."""

import asyncio
import base64
import sys
from contextlib import suppress

from sandfleet.devstack.connectors import NO_PODS, QUOTAS
from sandfleet.devstack.credentials import Context, write_kubeconfig
from sandfleet.kube import Conflict
from sandfleet.kube.resource import SECRETS, SERVICE_ACCOUNTS
from sandfleet.resources.names import SYSTEM_NAMESPACE


async def keep_pods_out(member):
    """On the local node, the Deployment's own would listen on all of the machine's addresses."""
    meta = {"namespace": SYSTEM_NAMESPACE, "name": NO_PODS}
    with suppress(Conflict):
        await member.create(QUOTAS, {"metadata": meta, "spec": {"hard": {"pods": "0"}}})


class ConnectorPod:
    """Its command, variables, files and account are those of the Deployment."""

    def __init__(self, guest):
        self._guest = guest
        self._root = guest.kubeconfig.parent / "pod"
        self.log = guest.kubeconfig.parent / "connector.log"

    async def _spec(self):
        return (await self._guest.connector.deployment.read(self._guest.member))["spec"]["template"]["spec"]

    async def mount_secrets(self):
        spec = await self._spec()
        mounts = {mount["name"]: mount["mountPath"] for mount in spec["containers"][0]["volumeMounts"]}
        for volume in (each for each in spec["volumes"] if "secret" in each):
            folder = self._root / mounts[volume["name"]].lstrip("/")
            folder.mkdir(parents=True, exist_ok=True)
            secret = await self._guest.member.get(SECRETS, SYSTEM_NAMESPACE, volume["secret"]["secretName"])
            for name, data in secret["data"].items():
                (folder / name).write_bytes(base64.b64decode(data))

    async def start(self, **settings):
        await self.mount_secrets()
        guest, spec = self._guest, await self._spec()
        path = SERVICE_ACCOUNTS.path(SYSTEM_NAMESPACE, spec["serviceAccountName"], "token")
        token = (await guest.member.call("POST", path, {"spec": {}}))["status"]["token"]
        context = Context(guest.cluster["server"], guest.cluster["certificate-authority"], token)
        write_kubeconfig(self._root / "kubeconfig", {"member": context})
        [container] = spec["containers"]
        given = {each["name"]: each["value"] for each in container["env"] if "value" in each}
        env = {
            name: f"{self._root}{value}" if value.startswith("/") else value for name, value in given.items()
        }
        own = {
            "kubeconfig": self._root / "kubeconfig",
            "health_address": "127.0.0.1:0",
            "drain_delay_seconds": 0,
        }
        env |= {f"SANDFLEET_{name.upper()}": str(value) for name, value in (own | settings).items()}
        with self.log.open("a") as log:
            command = sys.executable, *container["command"][1:]
            return await guest.fleet.spawn(*command, env=env, stdout=log, stderr=asyncio.subprocess.STDOUT)
