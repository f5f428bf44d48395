"""Three NATS servers in a cluster."""

import contextlib
import shutil

import nats

from sandfleet.devstack.errors import StackError
from tests.support.nats_servers import NatsServer, free_ports
from tests.support.waiting import eventually

SERVERS = 3
STARTS = 3
FORMING_SECONDS = 25


class NatsCluster:
    def __init__(self, directory, jetstream=""):
        ports = free_ports(2 * SERVERS)
        routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports[SERVERS:])
        self.servers = {
            f"nats-{number + 1}": NatsServer(
                directory / f"nats-{number + 1}",
                f"server_name: n{number + 1}\nmax_payload: 8MB\n"
                f"jetstream {{ store_dir: data, max_file_store: 1TB\n{jetstream} }}\n"
                f"cluster {{ name: chaos, listen: 127.0.0.1:{ports[SERVERS + number]}, routes: [{routes}] }}",
                ports[number],
            )
            for number in range(SERVERS)
        }
        self.url = ",".join(f"nats://127.0.0.1:{server.port}" for server in self.servers.values())

    async def start(self):
        """On empty disks. Now and then two form the cluster alone, and leave the third out for good."""
        for _ in range(STARTS):
            for server in self.servers.values():
                server.start()
            await eventually(lambda: all(server.is_listening() for server in self.servers.values()))
            with contextlib.suppress(AssertionError):
                await eventually(self._holds_a_stream_on_all, FORMING_SECONDS)
                return
            print("The NATS servers formed no whole cluster, and are wiped", flush=True)
            self.wipe()
        raise StackError(f"the NATS servers formed no whole cluster in {STARTS} starts")

    async def _holds_a_stream_on_all(self):
        with contextlib.suppress(nats.errors.Error, OSError):
            async with await nats.connect(self.url.partition(",")[0]) as connection:
                streams = connection.jetstream(timeout=2)
                await streams.add_stream(name="PROBE", num_replicas=SERVERS)
                return await streams.delete_stream("PROBE")
        return False

    def kill(self):
        for server in self.servers.values():
            server.kill()

    def wipe(self):
        self.kill()
        for server in self.servers.values():
            shutil.rmtree(server.directory / "data")

    def stream_directories(self):
        return [
            each for server in self.servers.values() for each in server.directory.glob("data/*/*/streams/*")
        ]
