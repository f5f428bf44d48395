"""One local stack, named by its directory. All that it knows is on disk, so any process may drive it."""

import os
import shlex
import signal
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from sandfleet.devstack.addresses import LOOPBACK, MAX_MEMBERS, hold_slot, is_free, take_free_slot
from sandfleet.devstack.cluster import Cluster
from sandfleet.devstack.earlier import earlier_stack, take_slot_again
from sandfleet.devstack.errors import StackError
from sandfleet.devstack.guard import GUARD, end_everything, spawn_guard
from sandfleet.devstack.host_ports import checked_host_ports, read_host_ports, write_host_ports
from sandfleet.devstack.interrupts import undone_on_failure
from sandfleet.devstack.nats_server import nats_part, nats_url
from sandfleet.devstack.parts import Part, wait_until_ready
from sandfleet.devstack.postgres import postgres_part
from sandfleet.devstack.processes import Process, ProcessTable
from sandfleet.devstack.programs import Progress
from sandfleet.devstack.services import (
    CONNECTOR_SERVER,
    CONSOLE,
    GATEWAY,
    SEARCH,
    connector_name,
    database_url,
    gateway_address,
    member_behind,
    patience_seconds,
    search_address,
    search_certificate,
    service_of,
    service_part,
    services_in_use,
)
from sandfleet.devstack.state import (
    DEFAULT_DIRECTORY,
    HUB,
    POOLS,
    STATE_FILE,
    StackOptions,
    State,
    locked,
    make_subdirectories,
    read_env,
    refuse_foreign_files,
    reset_directory,
)
from sandfleet.devstack.uplink import Uplink, write_uplink
from sandfleet.runtime.stopping import HAND_OVER_SIGNAL

STOP_GRACE_SECONDS = 10
DOWN_GRACE_SECONDS = 3
LOCK_SECONDS = 30


class Stack:
    """A name is a service (`claimer`), a further replica (`claimer-2`), `nats`, `postgres`, a cluster
    (`hub`, `member-1`), one process of a cluster (`hub-apiserver`) or a connector (`member-1-connector`).
    Every failure is a `StackError`.
    """

    def __init__(self, directory: str | os.PathLike[str] = DEFAULT_DIRECTORY) -> None:
        if sys.platform != "linux":
            raise StackError(
                "the local stack runs only on Linux. Elsewhere, use docker-compose.yml from Sandfleet's "
                "repository, which runs NATS and the services against a cluster of your own."
            )
        self.directory = Path(directory).expanduser().resolve()
        self.kubeconfig = self.directory / "kubeconfig"
        self.env_file = self.directory / "env"
        self.search_certificate = search_certificate(self.directory)
        self._processes = ProcessTable(self.directory)

    def up(self, options: StackOptions | None = None, progress: Progress | None = None) -> None:
        """Start the stack, with the data that it had before, and return when it is ready.

        Nothing is left running if that fails.
        """
        # Late, so that the other commands and the guard start quickly.
        from sandfleet.devstack.launch import launch
        from sandfleet.runtime.discovery import service_names

        options = options or StackOptions()
        wanted = service_names() if options.services is None else list(dict.fromkeys(options.services))
        _check(options, wanted, service_names())
        owner = Process.find(options.owner_pid) if options.owner_pid else None
        if options.owner_pid and not owner:
            raise StackError(f"the owner, process {options.owner_pid}, does not run")
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with locked(self.directory, seconds=0, busy=f"a stack is already starting in {self.directory}"):
                refuse_foreign_files(self.directory)
                self._refuse_if_running()
                earlier, report = earlier_stack(self.directory, options), progress or (lambda _: None)
                had = len(earlier.clusters) - 1 if earlier else 0
                for member in options.connectors:
                    _check_member(_cluster_names(options.members or had), member)
                with undone_on_failure(lambda: end_everything(self.directory)):
                    end_everything(self.directory)  # Whatever outlived a crash.
                    if earlier:
                        state = self._carry_on(earlier, options, owner, report)
                    else:
                        state = self._begin(options, owner)
                    if closed := sorted({*read_host_ports(self.directory)} - {*options.host_ports}):
                        report(f"No longer open to sandboxes: {', '.join(map(str, closed))}")
                    write_host_ports(self.directory, options.host_ports)
                    write_uplink(self.directory, None)
                    postgres = options.postgres or bool(state.postgres_password)
                    state.has_console = options.console if options.services is None else CONSOLE in wanted
                    chosen = None if options.services is None else wanted
                    launch(
                        self.directory,
                        state,
                        chosen,
                        report,
                        postgres=postgres,
                        pools=options.pools,
                        behind_connectors=options.connectors,
                    )
                    state.is_up = True
                    state.save(self.directory)
        except OSError as error:
            raise StackError(f"cannot set up a stack in {self.directory}: {error}") from error

    def down(self) -> bool:
        """End every process, pods included, and say whether any part ran. The data and the logs stay."""
        running = self.running() if (self.directory / STATE_FILE).exists() else []
        if state := State.load(self.directory):
            state.is_up = False
            state.save(self.directory)
            services = [name for name in running if service_of(state, name)]
            self._processes.stop(services, grace_seconds=DOWN_GRACE_SECONDS)
        end_everything(self.directory)
        return bool(running)

    def stop(self, name: str) -> None:
        """Stopping a cluster stops its control plane. Its node runs on, and so do the pods.

        A gateway frees its ports, and finishes its open streams in the background.
        """
        state = self._state()
        if service_of(state, name) == GATEWAY:
            with self._updating() as state:
                ports = (state.port(name), state.port(f"{name}/traffic"))
            self._processes.hand_over(
                name, HAND_OVER_SIGNAL, lambda: all(map(is_free, ports)), STOP_GRACE_SECONDS
            )
            return
        for stage in reversed(self._stages(state, name, {})):
            names = [part.name for part in stage if part.name != f"{name}-node"]
            self._processes.stop(names, grace_seconds=STOP_GRACE_SECONDS, first_signal=stage[0].stop_signal)

    def start(self, name: str, settings: Mapping[str, str] | None = None, wait: bool = True) -> list[str]:
        """Start what does not run, on the same ports as before. `settings` hold for this run of a service.

        Returns what it still waits for, which is nothing unless some other part is stopped.
        """
        with self._updating() as state:
            if not state.is_up:
                raise StackError(f"the stack in {self.directory} is down; start it with `sandfleet dev up`")
            if settings and not service_of(state, name):
                raise StackError(f"only a service takes settings, and {name} is not one")
            if settings and self._processes.find(name):
                raise StackError(f"{name} already runs; stop it first, or the settings cannot take effect")
            *earlier, last = self._stages(state, name, settings or {})
            if not self._processes.find(GUARD) and (slot_holder := hold_slot(state.slot)):
                spawn_guard(self.directory, state, slot_holder)
        for stage in earlier:
            self._spawn_stopped(stage)
            wait_until_ready(stage, self._processes)
        self._spawn_stopped(last)
        if not wait:
            return []
        return wait_until_ready(last, self._processes, patience_seconds=self._patience_seconds(state, name))

    def add_connector(self, member: str) -> None:
        """Puts a member of the running stack behind a connector, and returns once that has a link."""
        from sandfleet.devstack import connectors

        with self._updating() as state:
            _check_member(state.clusters, member)
            connectors.enrol(self.directory, state, member)
            state.connectors = sorted({*state.connectors, member})
            state.save(self.directory)
        self.start(CONNECTOR_SERVER)
        self.start(connector_name(member))

    def remove_connector(self, member: str) -> None:
        """Has the hub dial the member directly again."""
        from sandfleet.devstack import connectors

        with self._updating() as state:
            _check_member(state.clusters, member)
            ending = [name for name in self.running() if member_behind(state, name) == member]
            state.connectors = [name for name in state.connectors if name != member]
            connectors.withdraw(self.directory, state, member)
            state.save(self.directory)
        if not state.connectors:
            ending += [name for name in self.running() if service_of(state, name) == CONNECTOR_SERVER]
        self._processes.stop(ending, grace_seconds=STOP_GRACE_SECONDS)

    def open_host_ports(self, ports: Iterable[int]) -> None:
        """Sets the ports of this machine's loopback that Pods which start from now on may reach."""
        with self._updating():
            write_host_ports(self.directory, ports)

    def set_uplink(self, uplink: Uplink | None) -> None:
        """Sets the network that sandboxes which start from now on reach, in place of this machine's."""
        with self._updating():
            write_uplink(self.directory, uplink)

    def running(self) -> list[str]:
        return [name for name in self._processes.running() if name != GUARD]

    def pid(self, name: str) -> int:
        """For a cluster, that of its API server."""
        process = self._processes.find(self._process_name(name))
        if not process:
            raise StackError(f"{name} does not run")
        return process.pid

    def log_path(self, name: str) -> Path:
        return self._processes.log_path(self._process_name(name))

    def health_url(self, name: str) -> str:
        """Where a service answers /healthz, /readyz and /metrics."""
        return f"http://{LOOPBACK}:{self._service_part(name).port}"

    def gateway_url(self, name: str = GATEWAY) -> str:
        with self._updating() as state:
            return f"http://{gateway_address(state, name)}"

    def search_url(self, name: str = SEARCH) -> str:
        """Its certificate is the file `search_certificate`."""
        with self._updating() as state:
            return f"https://{search_address(state, name)}"

    def service_env(self, name: str) -> dict[str, str]:
        """The whole environment that the service would be started with."""
        return dict(self._service_part(name).env)

    @property
    def services(self) -> list[str]:
        """The services that it has, whether or not they run now."""
        return sorted(services_in_use(self._state()))

    @property
    def env(self) -> dict[str, str]:
        """The variables of the `env` file."""
        self._state()
        return read_env(self.directory)

    @property
    def nats_url(self) -> str:
        return nats_url(self._state())

    @property
    def database_url(self) -> str:
        return database_url(self.directory, self._state())

    def _begin(self, options: StackOptions, owner: Process | None) -> State:
        slot, slot_holder = take_free_slot()
        with slot_holder:
            state = State(
                slot=slot,
                node=options.node or "process",
                clusters=_cluster_names(options.members or 0),
                settings=dict(options.settings),
                external_nats_url=options.nats_url,
                owner=str(owner) if owner else None,
            )
            state.save(self.directory)
            reset_directory(self.directory)
            spawn_guard(self.directory, state, slot_holder)
        return state

    def _carry_on(
        self, earlier: State, options: StackOptions, owner: Process | None, progress: Progress
    ) -> State:
        progress(f"Carrying on with the data in {self.directory} (--fresh would delete it)")
        if dropped := sorted(earlier.settings.keys() - options.settings.keys()):
            progress(f"No longer set: {', '.join(dropped)}")
        with take_slot_again(self.directory, earlier) as slot_holder:
            state = replace(
                earlier,
                clusters=_cluster_names(options.members or len(earlier.clusters) - 1),
                settings=dict(options.settings),
                external_nats_url=options.nats_url,
                owner=str(owner) if owner else None,
                is_up=False,
                modules={},
            )
            make_subdirectories(self.directory)
            spawn_guard(self.directory, state, slot_holder)
        return state

    def _refuse_if_running(self) -> None:
        state = State.load(self.directory)
        if state and state.is_up and (running := self.running()):
            stopped = [name for name in state.ports if "/" not in name and name not in running]
            hint = f" Stopped parts, for `sandfleet dev start`: {', '.join(stopped)}." if stopped else ""
            raise StackError(
                f"a stack is already running in {self.directory}. To start it again, "
                f"run `sandfleet dev down --dir {shlex.quote(str(self.directory))}` first.{hint}"
            )

    def _state(self) -> State:
        state = State.load(self.directory)
        if not state or not self.env_file.exists():
            raise StackError(f"there is no stack in {self.directory}; start one with `sandfleet dev up`")
        return state

    @contextmanager
    def _updating(self) -> Iterator[State]:
        self._state()
        with locked(self.directory, seconds=LOCK_SECONDS, busy=f"the stack in {self.directory} is busy"):
            state = self._state()
            assigned = len(state.ports)
            yield state
            if len(state.ports) > assigned:
                state.save(self.directory)

    def _stages(self, state: State, name: str, settings: Mapping[str, str]) -> list[list[Part]]:
        if service := service_of(state, name):
            return [[service_part(self.directory, state, service, name, settings)]]
        if member := member_behind(state, name):
            from sandfleet.devstack.connectors import connector_part

            return [[connector_part(self.directory, state, member, name)]]
        clusters = {cluster: Cluster(self.directory, state, cluster).stages() for cluster in state.clusters}
        if name in clusters:
            return clusters[name]
        servers = [part for stages in clusters.values() for stage in stages for part in stage]
        if state.postgres_password:
            servers.insert(0, postgres_part(self.directory, state))
        if not state.external_nats_url:
            servers.insert(0, nats_part(self.directory, state))
        if named := [part for part in servers if part.name == name]:
            return [named]
        known = ", ".join(
            [
                *state.modules,
                *map(connector_name, state.connectors),
                *clusters,
                *(part.name for part in servers),
            ]
        )
        raise StackError(f"the stack has no part named {name!r}. It has {known}.")

    def _spawn_stopped(self, parts: list[Part]) -> None:
        with self._updating():
            for part in parts:
                if process := self._processes.find(part.name):
                    if process.frozen:
                        process.send(signal.SIGCONT)
                    continue
                if stopped := [name for name in part.needs if not self._processes.find(name)]:
                    raise StackError(f"{part.name} cannot start before {', '.join(stopped)}")
                self._processes.stop([part.name], grace_seconds=0)  # What a killed one left behind.
                if not is_free(part.port):
                    raise StackError(f"{part.name} cannot start: another program has its port, {part.port}")
                part.spawn(self._processes)

    def _patience_seconds(self, state: State, name: str) -> float | None:
        if service_of(state, name) or member_behind(state, name):
            return patience_seconds(state, self._processes)
        if name.endswith("-node") and not self._processes.find(f"{name.removesuffix('-node')}-apiserver"):
            return 0
        return None

    def _service_part(self, name: str) -> Part:
        with self._updating() as state:
            if service := service_of(state, name):
                return service_part(self.directory, state, service, name, {})
        raise StackError(f"{name!r} is not a service. The services are {', '.join(state.modules)}.")

    def _process_name(self, name: str) -> str:
        state = State.load(self.directory)
        return f"{name}-apiserver" if state and name in state.clusters else name


def _cluster_names(members: int) -> list[str]:
    return [HUB, *(f"member-{number + 1}" for number in range(members))]


def _check_member(clusters: list[str], member: str) -> None:
    if member == HUB or member not in clusters:
        known = f"The members are {', '.join(clusters[1:])}." if clusters[1:] else "Give --members."
        raise StackError(f"there is no member {member!r} to put behind a connector. {known}")


def _check(options: StackOptions, wanted: list[str], installed: list[str]) -> None:
    checked_host_ports(options.host_ports)
    if unknown := [name for name in options.pools if name not in POOLS]:
        raise StackError(f"there is no pool {unknown[0]!r}. The pools are {', '.join(POOLS)}.")
    if options.node not in (None, "process", "simulated"):
        raise StackError(f"the node must be process or simulated, not {options.node!r}")
    if not 0 <= (options.members or 0) <= MAX_MEMBERS:
        raise StackError(f"the number of members must be from 0 to {MAX_MEMBERS}, not {options.members}")
    if unknown := [name for name in wanted if name not in installed]:
        raise StackError(f"there is no service {unknown[0]!r}. The services are {', '.join(installed)}.")
