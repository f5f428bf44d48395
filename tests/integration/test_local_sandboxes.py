"""A sandbox of the local stack has a network, a root, a user and installed packages of its own."""

import asyncio
import importlib.util
import os
import secrets
import shutil
import stat
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from aiohttp import web
from e2b_code_interpreter import AsyncSandbox

from sandfleet.devstack.host_ports import HOST_NAME
from sandfleet.devstack.programs import NFTABLES, NOBODY, find_libraries
from sandfleet.devstack.which import which
from tests.support.agent_pools import agent_spec, claim, container_of, pod_home
from tests.support.packages import NPM_INSTALL, PIP_INSTALL, write_npm_package, write_wheel
from tests.support.previews import serve_command, served, view
from tests.support.waiting import eventually, eventually_equal

REPOSITORY = Path(__file__).parents[2]
SYSTEM_DIRECTORIES = "/ /root /etc /opt /usr/local /usr/local/bin /usr/local/lib /var/lib"


@pytest.fixture
async def served_files(live_world, tmp_path):
    """The port of a server on the machine's loopback, which has the files of `tmp_path`."""
    application = web.Application()
    application.router.add_static("/", tmp_path)
    runner = web.AppRunner(application)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield runner.addresses[0][1]
    live_world.stack.open_host_ports([])
    await runner.cleanup()


async def output(sandbox, command, **options):
    result = await sandbox.run(command, **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout.strip()


async def reaches(sandbox, host, port):
    return (await sandbox.run(f": </dev/tcp/{host}/{port}")).exit_code == 0


async def test_sandboxes_share_ports_and_reach_only_the_opened_ports_of_the_machine(live_world, served_files):
    world, port = live_world, served_files
    await world.apply_pool(0, **agent_spec())
    closed = await claim(world, previews="public")
    world.stack.open_host_ports([port])
    opened = await claim(world, previews="public")

    assert await reaches(opened, HOST_NAME, port)
    assert not await reaches(closed, HOST_NAME, port)
    for sandbox in (closed, opened):
        for host in ("127.0.0.1", "$POD_IP", "0.0.0.0"):
            assert not await reaches(sandbox, host, port)
        assert (await view(world, sandbox.id, port))[0] == 502
        await sandbox.run(serve_command("127.0.0.1:18800", "::1:18801", "0.0.0.0:80"))
    for sandbox in (closed, opened):
        assert (await served(world, sandbox.id, 80))["at"] == [sandbox.ip, 80]
        assert (await served(world, sandbox.id, 18800))["at"] == ["127.0.0.1", 18800]
        assert (await served(world, sandbox.id, 18801))["at"] == ["::1", 18801]


@pytest.mark.system
async def test_containers_share_a_network_that_outlasts_them_and_ends_with_the_pod(live_world):
    world, spec = live_world, agent_spec()
    command = ["sh", "-c", f"{serve_command('0.0.0.0:18802')} wait"]
    probe = {"httpGet": {"port": 18802}}
    sidecar = {"name": "side", "image": "example:1", "command": command, "readinessProbe": probe}
    container_of(spec)["volumeMounts"].append({"name": "more", "mountPath": "/data"})
    spec["template"]["spec"]["containers"].append(sidecar)
    spec["template"]["spec"]["volumes"] = [{"name": "more", "emptyDir": {}}]
    await world.apply_pool(0, **spec)
    sandbox = await claim(world)
    network = await output(sandbox, "echo kept | tee /data/a >/etc/kept; readlink /proc/self/ns/net")
    await sandbox.run("(sleep 0.2; kill -KILL $PPID) >/dev/null 2>&1 &")

    async def restarts():
        statuses = (await world.pod(sandbox.name))["status"]["containerStatuses"]
        return [(each["restartCount"], each["ready"]) for each in statuses]

    await eventually_equal(restarts, [(1, True), (0, True)])
    await world.wait_for_state(sandbox.id, "running")
    assert await eventually(lambda: output(sandbox, "cat /etc/kept ~/data/a")) == "kept\nkept"
    assert await reaches(sandbox, "127.0.0.1", 18802)

    def members():
        return [
            link for link in Path("/proc").glob("[0-9]*/ns/net") if os.path.realpath(link).endswith(network)
        ]

    assert members()
    directory = (await pod_home(world, sandbox.name)).parent
    await sandbox.release()
    await eventually_equal(lambda: (members(), directory.exists()), ([], False))


async def test_the_user_is_user_and_root_changes_only_its_own_sandbox(live_world):
    await live_world.apply_pool(0, **agent_spec())
    sandbox, other = await asyncio.gather(claim(live_world), claim(live_world))
    name = f"mark-{secrets.token_hex(4)}"
    who = 'echo $(whoami) $(id -u) $(id -gn) "$HOME" "$PWD" ~user'

    assert await output(sandbox, who) == "user 1000 user /home/user /home/user /home/user"
    assert await output(sandbox, who, user="root") == "root 0 root /root /root /home/user"
    assert await output(sandbox, "sudo -n whoami; sudo -E A=b sh -c 'echo $A'") == "root\nb"
    assert await output(sandbox, "sudo -u user whoami", user="root") == "user"
    await output(sandbox, f"for each in {SYSTEM_DIRECTORIES}; do sudo touch $each/{name} || exit; done")
    await output(sandbox, "echo >/dev/null && ! sudo chmod --reference=/dev/null /dev/null")
    await sandbox.files.write(name, "text")
    assert await output(sandbox, f"stat -c %U:%G ~/{name}") == "user:user"
    for directory in SYSTEM_DIRECTORIES.split():
        assert not os.path.lexists(Path(directory, name))
        await output(other, f"test ! -e {directory}/{name}")


@pytest.mark.system
async def test_installs_reach_the_next_cell_and_nobody_else_and_outlast_the_node(
    e2b_world, served_files, tmp_path
):
    world, url = e2b_world, f"http://{HOST_NAME}:{served_files}"
    world.stack.open_host_ports([served_files])
    await world.apply_pool(0, **agent_spec("code-interpreter-v1"))
    sandbox, other = await asyncio.gather(AsyncSandbox.create("pool"), claim(world))
    # The agent cannot start with this in place of aiohttp.
    mine, breaking = (f"{url}/{write_wheel(tmp_path, name).name}" for name in ("mine", "aiohttp"))
    tool = f"{url}/{write_npm_package(tmp_path, 'tool').name}"

    async def run(command):
        return (await sandbox.commands.run(command)).stdout

    await sandbox.run_code("1")
    await run(f"{PIP_INSTALL} {mine} && python -m {PIP_INSTALL} {breaking}")
    await run(f"{NPM_INSTALL} {tool} && {NPM_INSTALL} -g {tool}")
    assert (await sandbox.run_code("import mine; mine.WHERE")).text == "installed"
    for language, code in {
        "bash": "tool",
        "js": "require('tool')",
        "ts": "console.log('installed' as string)",
    }.items():
        assert (await sandbox.run_code(code, language=language)).logs.stdout == ["installed\n"]
    assert not importlib.util.find_spec("mine")
    await output(other, "! python -c 'import mine' && ! which tool && python -c 'import aiohttp.web'")

    deleted = (await pod_home(world, other.name)).parent.with_name(str(uuid.uuid4()))
    (deleted / "root").mkdir(parents=True)  # As a Pod leaves it that is deleted while no node runs.
    await world.restart("hub-node")

    async def uses_them():
        try:
            return await run("mine; aiohttp; tool; node -e 'require(\"tool\")'")
        except Exception as error:
            raise AssertionError from error

    assert await eventually(uses_them) == "installed\n" * 4
    await eventually_equal(deleted.exists, False)


def nftables():
    return find_libraries(NFTABLES, Path(os.devnull), print)


def run_lone_sandbox(directory, *scripts, under=(), pasta=None):
    programs = (which("bwrap"), which("pasta") if pasta is None else pasta, which("node"), nftables())
    script = REPOSITORY / "tests/support/lone_sandbox.py"
    command = [*under, sys.executable, "-P", script, directory, *programs, *scripts]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout


def as_nobody(directory):
    """A view of the machine in which `nobody` owns the directory, and finds what the tests run."""
    os.chown(directory, NOBODY, NOBODY)
    prefixes = (Path(which(program)).resolve().parents[1] for program in ("bwrap", "pasta", "node"))
    closed, opened = set(), []
    for path in (directory, REPOSITORY, Path(sys.prefix), Path(sys.base_prefix), nftables(), *prefixes):
        if shut := [parent for parent in path.parents if not parent.stat().st_mode & stat.S_IXOTH]:
            closed.add(shut[-1])
            opened += [word for parent in reversed(path.parents) for word in ("--dir", parent)]
            opened += ["--bind" if path == directory else "--ro-bind", path, path]
    view = ["--dev-bind", "/", "/", *(word for path in closed for word in ("--tmpfs", path)), *opened]
    return [which("bwrap"), *view, "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]


@pytest.mark.system
def test_a_developer_who_is_not_root_gets_the_same_machine(tmp_path):
    change = f"""
        test "$(whoami) $(sudo whoami) $PWD" = "user root /home/user"
        for each in {SYSTEM_DIRECTORIES}; do sudo touch $each/kept; done
        echo '# kept' | sudo tee -a /etc/profile
    """
    check = f"for each in {SYSTEM_DIRECTORIES}; do test -e $each/kept; done; grep '# kept' /etc/profile"
    under = as_nobody(tmp_path) if os.geteuid() == 0 else ()
    assert "no firewall" not in run_lone_sandbox(tmp_path, change, check, under=under)


@pytest.mark.system
def test_what_a_sandbox_leaves_among_its_installs_has_no_effect_outside_it(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    change = f"""
        cd "$NPM_CONFIG_PREFIX"
        for name in nsenter unshare; do printf '#!/bin/sh\\nexit 1' >bin/$name; chmod +x bin/$name; done
        rm -r lib; ln -s {outside} lib
    """
    run_lone_sandbox(tmp_path / "a stack, é", change, "sudo python -c 'import aiohttp'")
    assert not list(outside.iterdir())


@pytest.mark.system
def test_without_overlays_or_pasta_the_node_says_so_and_the_root_stays_writable(tmp_path):
    """An overlay cannot keep its changes on another overlay, as in a container."""
    for name in ("lower", "upper", "work", "stack"):
        (tmp_path / name).mkdir()
    mount = '(cd "$0"; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay stack) && "$@"'
    under = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, tmp_path]
    files = "/kept /etc/kept /opt/kept /root/kept /usr/local/bin/kept"

    warnings = run_lone_sandbox(
        tmp_path / "stack", f"sudo touch {files}", f"ls {files}", under=under, pasta=""
    )
    assert "the rest of /usr is read-only" in warnings and "cannot reach other machines" in warnings


@pytest.mark.system
def test_without_its_own_namespaces_a_sandbox_of_root_cannot_administer_the_machine(tmp_path):
    under = ["unshare", "--map-root-user", "--mount", "env", f"PATH={tmp_path}"]
    (tmp_path / "find").symlink_to(shutil.which("find"))  # But nothing of util-linux.
    script = "grep 'CapEff:.00000000000000eb' /proc/self/status; test ! -w /usr"
    assert "is not on PATH" in run_lone_sandbox(tmp_path, script, under=under)


MACHINE_WITH_A_LOCAL_RESOLVER = """
import socket, subprocess, sys, threading
resolver = socket.socket(type=socket.SOCK_DGRAM)
resolver.bind(("127.0.0.53", 53))
def answer():
    while True:
        query, asker = resolver.recvfrom(512)
        record = bytes.fromhex("c00c 0001 0001 00000001 0004") + socket.inet_aton("192.0.2.7")
        resolver.sendto(query[:2] + bytes.fromhex("8180 0001 0001 0000 0000") + query[12:] + record, asker)
threading.Thread(target=answer, daemon=True).start()
with socket.create_server(("0.0.0.0", 8000)):
    sys.exit(subprocess.call(sys.argv[1:]))
"""


@pytest.mark.system
def test_names_resolve_through_a_loopback_resolver_with_no_default_route(tmp_path):
    """The machine is a network namespace with nothing but a loopback, so no packet can leave it."""
    (resolvers := tmp_path / "resolv.conf").write_text("nameserver 127.0.0.53\n")
    machine = [which("bwrap"), "--unshare-user", "--uid", "0", "--cap-add", "ALL", "--unshare-net"]
    machine += ["--dev-bind", "/", "/", "--ro-bind", resolvers, Path("/etc/resolv.conf").resolve()]
    script = """
        test "$(python -c 'import socket; print(socket.gethostbyname("example.test"))')" = 192.0.2.7
        router=$(python -c 'import socket; print(socket.inet_ntoa(bytes.fromhex(input())[::-1]))' \\
            < <(awk '$2 == "00000000" {print $3}' /proc/net/route))
        for address in 127.0.0.1 ${router:?}; do
            if timeout 5 bash -c ": </dev/tcp/$address/8000"; then exit 1; fi
        done
    """
    developer = ["unshare", "--map-user=1234", "--map-group=1234"]
    under = [*machine, sys.executable, "-c", MACHINE_WITH_A_LOCAL_RESOLVER, *developer]
    assert not run_lone_sandbox(tmp_path, script, under=under).strip()


@pytest.mark.system
def test_without_user_namespaces_the_node_says_what_is_missing_and_installs_stay_apart(tmp_path):
    script = f"{PIP_INSTALL} {write_wheel(tmp_path, 'mine')}; mine; if sudo true; then exit 1; fi"
    refusing = [which("bwrap"), "--unshare-user", "--disable-userns", "--cap-drop", "ALL"]
    refusing += ["--dev-bind", "/", "/"]

    warnings = run_lone_sandbox(tmp_path, script, under=refusing)
    assert "no network, writable root or user of their own" in warnings and "The cause: " in warnings
    assert "network rules and secrets are refused. The cause: this machine gives" in warnings
    assert not importlib.util.find_spec("mine")
