"""The stack's PostgreSQL server, for `dev up --postgres`."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from sandfleet.devstack import programs
from sandfleet.devstack.addresses import LOOPBACK
from sandfleet.devstack.errors import StackError
from sandfleet.devstack.parts import Part
from sandfleet.devstack.processes import KILL_SECONDS, POLL_SECONDS, ProcessTable, as_user, inherited_env
from sandfleet.devstack.state import STATE_FILE, State, link_program, remove, write_private

POSTGRES = "postgres"
USER = "sandfleet"
DATABASE = "inventory"
# SIGTERM would wait for every client to leave.
FAST_SHUTDOWN = signal.SIGINT
SETUP_SECONDS = 120
SHUTDOWN_SECONDS = 3
# PostgreSQL does not run as root. Root's server runs as nobody, who may be unable to enter the stack's
# directory and $TMPDIR, so its data is here while the stack is up, and in `STOPPED` while it is down.
PUBLIC_DIRECTORY = Path("/tmp")
STOPPED = "postgres.stopped"
# A copy has this name while it is not whole.
PARTIAL = "postgres.partial"
SERVER_SETTINGS = {
    "listen_addresses": LOOPBACK,
    "unix_socket_directories": "",
    "max_connections": "200",
    # The default leaves files in /dev/shm after a kill.
    "dynamic_shared_memory_type": "mmap",
}


def postgres_url(state: State, database: str = DATABASE) -> str:
    return f"postgresql://{USER}:{state.postgres_password}@{state.address(POSTGRES)}/{database}"


def prepare_postgres(directory: Path, state: State, progress: programs.Progress) -> None:
    """Finds the programs, and the earlier data. Without any, makes one user and one empty database."""
    processes = ProcessTable(directory)
    state.programs |= programs.find_programs([programs.POSTGRESQL], processes.log_path("fetch"), progress)
    link_program(directory, state, "psql")
    user = programs.POSTGRESQL.user
    if not state.postgres_password:  # What a setup that did not finish has left.
        remove(directory / POSTGRES)
        remove(directory / STOPPED)
    if not (directory / POSTGRES).exists():
        _make_home(directory, user)
    data = _data_directory(directory)
    if (directory / STOPPED).exists():
        _copy_back(directory, data, user)
    if (data / "PG_VERSION").exists():
        return
    if state.postgres_password:
        progress("PostgreSQL's data is gone, so the inventory is built again from the clusters")
    state.postgres_password = state.postgres_password or secrets.token_hex(16)
    remove(data)
    try:
        _create(data, state, state.postgres_password, processes.log_path(POSTGRES))
    except BaseException:
        remove(data)  # Or the next start would take it for whole.
        raise


def _create(data: Path, state: State, password: str, log: Path) -> None:
    user = programs.POSTGRESQL.user
    password_file = data.with_name("password")
    data.mkdir(mode=0o700)
    write_private(password_file, password)
    if user is not None:
        for path in (data, password_file):
            os.chown(path, user, user)

    access = [f"--username={USER}", f"--pwfile={password_file}", "--auth=scram-sha-256"]
    _set_up([state.programs["initdb"], *access, "--encoding=UTF8", "--no-locale", "--no-sync"], data, log)
    password_file.unlink()
    alone = [state.programs["postgres"], "--single", "-F", "-c", "exit_on_error=on", "template1"]
    _set_up(alone, data, log, f"CREATE DATABASE {DATABASE}\n")


def postgres_part(directory: Path, state: State) -> Part:
    data = _data_directory(directory)
    settings = SERVER_SETTINGS | {"port": str(state.port(POSTGRES))}
    if state.owner:  # It ends with that process, so it need not survive a crash of the machine.
        settings |= {"fsync": "off", "full_page_writes": "off"}
    return Part(
        name=POSTGRES,
        command=[state.programs["postgres"], *(f"--{name}={value}" for name, value in settings.items())],
        env=_environment(data),
        port=state.port(POSTGRES),
        ready_path=None,
        is_ready=lambda: _takes_queries(data),
        before_start=lambda: _clear_after_crash(data),
        stop_signal=FAST_SHUTDOWN,
        user=programs.POSTGRESQL.user,
        cwd=data,
    )


def end_postgres(directory: Path) -> None:
    """Until the next `up`. Asked first, since a killed server leaves shared memory behind."""
    processes = ProcessTable(directory)
    processes.stop([POSTGRES], grace_seconds=SHUTDOWN_SECONDS, first_signal=signal.SIGQUIT)
    data = _data_directory(directory)
    is_outside = (directory / POSTGRES).is_symlink() and data.exists()
    if is_outside and (directory / STATE_FILE).exists() and not (directory / STOPPED).exists():
        try:
            remove(directory / PARTIAL)
            shutil.copytree(data, directory / PARTIAL, symlinks=True)
            (directory / PARTIAL).rename(directory / STOPPED)
        except OSError as error:
            raise StackError(f"PostgreSQL's data stays in {data}, as it cannot be copied: {error}") from error
    for public in PUBLIC_DIRECTORY.glob(f"{_public_prefix(processes)}*"):
        with suppress(OSError):
            if public.lstat().st_uid == os.geteuid():
                shutil.rmtree(public)


def _make_home(directory: Path, user: int | None) -> None:
    (home := directory / POSTGRES).unlink(missing_ok=True)  # A link to where the data was.
    if user is None:
        home.mkdir(mode=0o700)
    else:
        public = Path(tempfile.mkdtemp(prefix=_public_prefix(ProcessTable(directory)), dir=PUBLIC_DIRECTORY))
        public.chmod(0o711)
        home.symlink_to(public)


def _copy_back(directory: Path, data: Path, user: int | None) -> None:
    shutil.copytree(directory / STOPPED, data, symlinks=True)
    if user is not None:
        for path in (*data.rglob("*"), data):
            os.chown(path, user, user, follow_symlinks=False)
    remove(directory / PARTIAL)
    remove((directory / STOPPED).rename(directory / PARTIAL))


def _public_prefix(processes: ProcessTable) -> str:
    return f"sandfleet-postgres-{processes.stack_id}-"


def _data_directory(directory: Path) -> Path:
    return (directory / POSTGRES).resolve() / "data"


def _environment(data: Path) -> dict[str, str]:
    return inherited_env() | {"PGDATA": str(data), "LC_ALL": "C"}


def _set_up(command: list[str], data: Path, log: Path, script: str = "") -> None:
    try:
        with log.open("ab") as output:
            subprocess.run(
                command,
                input=script.encode(),
                env=_environment(data),
                cwd=data,
                stdout=output,
                stderr=output,
                timeout=SETUP_SECONDS,
                check=True,
                **as_user(programs.POSTGRESQL.user),
            )
    except subprocess.SubprocessError as error:
        late = isinstance(error, subprocess.TimeoutExpired)
        how = f"was not done in {SETUP_SECONDS} s" if late else "failed"
        raise StackError.with_log(f"setting up PostgreSQL with {command[0]} {how}", log) from None


def _takes_queries(data: Path) -> bool:
    """The port is open during recovery too. pg_ctl reads the same line."""
    try:
        return "ready" in (data / "postmaster.pid").read_text().split()[-1:]
    except FileNotFoundError:
        return False


def _clear_after_crash(data: Path) -> None:
    """A killed server's children end by themselves, and a new one refuses to start until they have."""
    deadline = time.monotonic() + KILL_SECONDS
    while _is_in_use(data) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
    (data / "postmaster.pid").unlink(missing_ok=True)


def _is_in_use(data: Path) -> bool:
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cwd").readlink() == data:
                return True
    return False
