"""`python -m sandfleet.devstack.node`, as the stack starts it."""

import argparse
import asyncio
import logging
import signal
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Network
from pathlib import Path

from aiohttp import web

from sandfleet.bounded.http import HEALTH_LIMITS, Runner
from sandfleet.devstack.addresses import LOOPBACK
from sandfleet.devstack.node import logs
from sandfleet.devstack.node.pod_ips import PodIps
from sandfleet.devstack.node.pod_watch import PodRunner, PodWatch
from sandfleet.devstack.node.process import ProcessPods
from sandfleet.devstack.node.provisioner import Provisioner
from sandfleet.devstack.node.registration import Registration
from sandfleet.devstack.node.sandbox.trial import prepare_for_sandboxes
from sandfleet.devstack.node.simulated import SimulatedPods
from sandfleet.devstack.node.workspace import Host
from sandfleet.kube import Kube
from sandfleet.runtime import event_loop
from sandfleet.runtime.http.hardening import raise_open_files_limit


async def run(arguments: argparse.Namespace) -> None:
    ips = PodIps(arguments.network)
    async with await Kube.connect(arguments.kubeconfig, agent="sandfleet-node") as kube:
        runner: PodRunner
        earlier: set[str] = set()
        if arguments.kind == "simulated":
            runner = SimulatedPods(kube, ips)
            find_log: logs.FindLog = _no_log
        else:
            host = Host(
                arguments.stack,
                arguments.homes,
                arguments.logs,
                arguments.bwrap,
                arguments.pasta,
                arguments.node,
                arguments.nftables,
            )
            missing = await prepare_for_sandboxes(host)
            arguments.warnings.write_text("".join(f"{' '.join(line.split())}\n" for line in missing))
            arguments.no_firewall.write_text(host.no_firewall)
            runner = ProcessPods(kube, ips, host, arguments.volumes)
            find_log = runner.find_log
            earlier = host.pod_uids()
        pods = PodWatch(kube, arguments.name, runner, ips, earlier)
        registration = Registration(
            kube, arguments.name, arguments.network, arguments.kubelet_port, on_recovery=runner.reassert
        )

        async def readyz(_: web.BaseRequest) -> web.Response:
            if registration.registered and pods.listed:
                return web.Response(text="ok\n")
            return web.Response(status=503, text="waiting for the API server\n")

        kubelet = Runner(partial(logs.serve_log, find_log), logs.LIMITS, drain_seconds=0)
        await kubelet.setup()
        tls = logs.server_tls(arguments.certificate, arguments.key, arguments.client_certificate)
        await web.TCPSite(kubelet, LOOPBACK, arguments.kubelet_port, ssl_context=tls).start()
        server = Runner(readyz, HEALTH_LIMITS, drain_seconds=0)
        await server.setup()
        await web.TCPSite(server, LOOPBACK, arguments.port).start()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(runner.run())
            tasks.create_task(pods.run())
            tasks.create_task(registration.run())
            tasks.create_task(Provisioner(kube, arguments.volumes).run())


def _no_log(*_: object) -> logs.RunLog:
    raise logs.NoLog("the simulated node runs nothing, so it has no logs")


async def run_until_signalled(arguments: argparse.Namespace) -> None:
    node = asyncio.create_task(run(arguments))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, node.cancel)
    with suppress(asyncio.CancelledError):
        await node


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kind", choices=["process", "simulated"], required=True)
    parser.add_argument("--name", required=True)
    parser.add_argument("--kubeconfig", required=True)
    parser.add_argument("--port", type=int, required=True, help="where to answer /readyz")
    parser.add_argument("--kubelet-port", type=int, required=True, help="where to serve logs")
    parser.add_argument("--certificate", type=Path, required=True)
    parser.add_argument("--key", type=Path, required=True)
    parser.add_argument("--client-certificate", type=Path, required=True, help="that of the API server")
    parser.add_argument("--network", type=IPv4Network, required=True, help="the pods' addresses")
    parser.add_argument("--stack", type=Path, required=True, help="the directory to hide from pods")
    parser.add_argument("--homes", type=Path, required=True)
    parser.add_argument("--volumes", type=Path, required=True, help="where PersistentVolumes keep their data")
    parser.add_argument("--logs", type=Path, required=True)
    parser.add_argument("--warnings", type=Path, required=True, help="where to write what sandboxes lack")
    parser.add_argument("--no-firewall", type=Path, required=True, help="where to write why they have none")
    for program in ("bwrap", "pasta", "node", "nftables"):
        parser.add_argument(f"--{program}", default="")
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    raise_open_files_limit()  # Each relayed connection takes two.
    event_loop.run(run_until_signalled(parser.parse_args()))


if __name__ == "__main__":
    main()
