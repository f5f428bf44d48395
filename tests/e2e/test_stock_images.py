"""The pools of deploy/examples/stock-pools.yaml, with the unmodified E2B SDK."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import e2b as sdk
import pytest
from e2b_code_interpreter import Sandbox

from tests.e2e import node, pools, release
from tests.e2e.isolate import NODE_IP
from tests.e2e.packages import serving_packages
from tests.e2e.pools import claim, output, stock_pool
from tests.support.sample_project import assert_whole_session, serving_sample_project

INTERPRETER = "code-interpreter-v1"
GATEWAYS = ("-n", release.NAMESPACE, "-l", "app.kubernetes.io/component=gateway")
SECONDS = 300


def full_stock_pool(namespace, name):
    node.apply(stock_pool(namespace, name))
    pools.wait_until_full(namespace, name)


@pytest.fixture
def interpreter(e2b, namespace):
    full_stock_pool(namespace, INTERPRETER)
    with Sandbox.create(timeout=3600) as sandbox:
        yield sandbox


def shell(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=SECONDS, **options).stdout.strip()


def cell(sandbox, code, language=None):
    done = sandbox.run_code(code, language=language, timeout=SECONDS)
    assert done.error is None
    return "".join(done.logs.stdout).strip()


def test_the_base_pool_has_tools_and_a_root_that_is_not_the_nodes(e2b, namespace):
    full_stock_pool(namespace, "base")

    with sdk.Sandbox.create() as sandbox:
        assert (
            shell(sandbox, "echo $(id -un) $PWD $HOME $(stat -c %U .)") == "user /home/user /home/user user"
        )
        assert shell(sandbox, "sudo sh -c 'echo $(id -un) $HOME'") == "root /root"
        assert shell(sandbox, "echo $(id -un) $PWD", user="root") == "root /root"
        inside, outside, _ = map(int, shell(sandbox, "cat /proc/self/uid_map").split())
        assert inside == 0 < outside
        agent = shell(sandbox, "sudo readlink /proc/1/ns/user")
        assert agent != str(Path("/proc/self/ns/user").readlink())

        sandbox.files.write("main.c", "int main() { return 0; }")
        shell(sandbox, "make main && ./main && git --version && curl --version && npm --version")
        found = {
            shell(sandbox, f"{way} which python pip node", user=user)
            for way, user in (("", "user"), ("sudo", "user"), ("sudo -i", "user"), ("", "root"))
        }
        assert found == {"/opt/sandfleet/bin/python\n/opt/sandfleet/bin/pip\n/opt/node/bin/node"}


def test_a_resumed_stock_sandbox_has_its_home_and_sudo(client, namespace):
    full_stock_pool(namespace, "base")
    sandbox = claim(client, namespace, "base")
    output(sandbox, "install -m 600 /dev/null mine && sudo touch roots")

    sandbox.pause(mode="files")
    sandbox.resume()

    assert output(sandbox, "sudo stat -c %U:%a mine roots").split() == ["user:600", "root:644"]


def test_the_next_cell_imports_what_pip_npm_and_apt_have_installed(interpreter, tmp_path):
    with serving_packages(tmp_path) as url:
        envs = {"PIP_FIND_LINKS": f"{url}/pip/", "PIP_TRUSTED_HOST": NODE_IP, "PIP_NO_INDEX": "1"}
        envs |= {"NPM_CONFIG_REGISTRY": f"{url}/npm/", "NPM_CONFIG_AUDIT": "false"}
        assert cell(interpreter, "console.log(1)", "js") == "1"  # Both kernels run before the installs.
        for command in (
            "pip install by_user && sudo pip install by_root",
            "npm install here && npm install -g everywhere && sudo npm install -g by-root",
            f"echo 'deb [trusted=yes] {url}/apt ./' | sudo tee /etc/apt/sources.list",
            "sudo apt-get update && sudo apt-get install --yes greeter",
        ):
            shell(interpreter, command, envs=envs)

        assert (
            cell(interpreter, "import by_user, by_root; print(by_user.NAME, by_root.NAME)")
            == "by_user by_root"
        )
        required = "console.log(require('here'), require('everywhere'), require('by-root'))"
        assert cell(interpreter, required, "js") == "here everywhere by-root"
        assert cell(interpreter, "echo $(greet) $(say-everywhere)", "bash") == "Hello from greeter everywhere"

        shell(interpreter, "sudo pip install aiohttp==99 && ! python -c 'import aiohttp'", envs=envs)
    program = shell(interpreter, "tr '\\0' '\\n' < /proc/1/cmdline | head -1")
    shell(interpreter, f"{program} -I -c 'import sandfleet.agent.main'")
    assert shell(interpreter, "find /opt/agent /opt/sandfleet-agent -writable") == ""


def test_the_interpreter_has_the_data_stack_charts_and_typescript(interpreter):
    stack = "bs4, numpy, openpyxl, pandas, PIL, plotly, requests, scipy.stats, seaborn, sklearn.svm, sympy"
    cell(interpreter, f"import {stack}")

    drawn = interpreter.run_code("seaborn.lineplot(x=[1, 2], y=[3, 4]).set_title('Up');", timeout=SECONDS)

    [result] = drawn.results
    assert (result.chart.title, bool(result.png)) == ("Up", True)
    assert cell(interpreter, "const n: number = 6 * 7; console.log(n)", "ts") == "42"


def test_a_whole_coding_session_across_killed_gateways(e2b, namespace):
    full_stock_pool(namespace, INTERPRETER)
    kill = f"kubectl delete pods {' '.join(GATEWAYS)} --grace-period=1"

    with serving_sample_project(NODE_IP) as project:
        done = subprocess.run(project.session_command(kill), capture_output=True, text=True, timeout=900)

    node.kubectl("rollout", "status", "deployment", *GATEWAYS)
    assert done.returncode == 0, done.stderr
    assert_whole_session(done.stdout)


def test_a_rolling_restart_of_the_gateway_breaks_no_running_command(e2b, namespace):
    full_stock_pool(namespace, "base")
    count = "n=0; until [ -e stop ]; do echo $((n++)); sleep 0.2; done; echo end; exit 7"
    has_begun = Event()

    with sdk.Sandbox.create(timeout=3600) as sandbox, ThreadPoolExecutor() as threads:
        running = threads.submit(
            sandbox.commands.run, count, timeout=900, on_stdout=lambda _: has_begun.set()
        )
        try:
            assert has_begun.wait(SECONDS)
            node.kubectl("rollout", "restart", "deployment", *GATEWAYS)
            node.kubectl("rollout", "status", "deployment", *GATEWAYS, seconds=SECONDS)
            # The old one that has nothing to drain is gone, so the other has been told to stop too.
            node.wait_for(lambda: len(node.get("pods", *GATEWAYS)) <= 3)
            assert not running.done()
        finally:
            sandbox.files.write("stop", "")
        with pytest.raises(sdk.CommandExitException) as ended:
            running.result()

    *numbers, last = ended.value.stdout.split()
    assert (numbers, last, ended.value.exit_code) == ([str(n) for n in range(len(numbers))], "end", 7)
    node.wait_for(lambda: len(node.get("pods", *GATEWAYS)) == 2)
