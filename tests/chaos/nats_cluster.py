"""Three NATS servers, of a version whose clustering is sounder than 2.9's."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import nats

from sandfleet.devstack.errors import StackError
from sandfleet.devstack.fetch import PRIVATE_APT_CONFIG
from sandfleet.devstack.programs import Package, cache_directory, on_path
from tests.e2e.shell import run
from tests.support.nats_servers import NatsServer, free_ports
from tests.support.waiting import eventually

SERVERS = 3
WANTED = Package("nats-server", ("nats-server",), (2, 10, 27), series="trixie")
DOWNLOAD_SECONDS = 600
STARTS = 3
FORMING_SECONDS = 25


def find_program():
    """From PATH, or else Debian 13's, which also runs on Debian 12."""
    if found := on_path(WANTED):
        return found["nats-server"]
    program = WANTED.prefix(cache_directory()) / "nats-server"
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=program.parent) as scratch:
            _download(Path(scratch)).rename(program)
    return str(program)


def _download(scratch):
    sources = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    mirror = next((source for source in sources if source.rstrip("/").endswith("/debian")), None)
    if not mirror:
        raise StackError("apt knows no mirror of Debian, so put nats-server 2.10.27 or newer on PATH")
    (scratch / "lists/partial").mkdir(parents=True)
    (scratch / "sources.list").write_text(f"deb {mirror} {WANTED.series} main\n")
    (scratch / "apt.conf").write_text(
        f'{PRIVATE_APT_CONFIG}Dir::State::Lists "{scratch}/lists"; Dir::Cache "{scratch}";\n'
        f'Dir::Etc::SourceList "{scratch}/sources.list"; Dir::Etc::SourceParts "-";\n'
    )
    for command in (["update"], ["download", "nats-server"]):
        run("apt-get", "-c", "apt.conf", *command, cwd=scratch, seconds=DOWNLOAD_SECONDS)
    run("dpkg-deb", "--extract", next(scratch.glob("*.deb")), scratch / "unpacked")
    return next(scratch.glob("unpacked/usr/*bin/nats-server"))


class NatsCluster:
    def __init__(self, directory):
        program, ports = find_program(), free_ports(2 * SERVERS)
        routes = ", ".join(f'"nats://127.0.0.1:{port}"' for port in ports[SERVERS:])
        self.servers = {
            f"nats-{number + 1}": NatsServer(
                directory / f"nats-{number + 1}",
                f"server_name: n{number + 1}\nmax_payload: 8MB\n"
                "jetstream { store_dir: data, max_file_store: 1TB }\n"
                f"cluster {{ name: chaos, listen: 127.0.0.1:{ports[SERVERS + number]}, routes: [{routes}] }}",
                ports[number],
                program=program,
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
