"""The runtime agent-runtime, in images that know nothing of Sandfleet."""

import urllib.request
from contextlib import suppress

import pytest
from e2b_code_interpreter import Sandbox

from sandfleet.client import SandfleetError
from tests.e2e import images, node, pools
from tests.e2e.pools import INJECT, claim, full_pool, output, pod_of


def page(sandbox):
    request = urllib.request.Request(sandbox.url_for(8000), headers=sandbox.headers)
    with urllib.request.urlopen(request, timeout=30) as answer:
        return answer.read().decode().strip()


def test_the_e2b_sdk_runs_in_a_base_image_that_has_no_python(e2b, namespace):
    pools.allow_root(namespace)
    full_pool(namespace, images.DEBIAN, runtimes=INJECT, container={"securityContext": {}})

    with Sandbox.create("pool", envs={"NAME": "world"}) as sandbox:
        sandbox.files.write("greeting", "Hello,")
        done = sandbox.commands.run("echo $(cat greeting) $NAME $(id -un) $(cat /proc/1/comm)")
        assert (done.stdout, done.stderr) == ("Hello, world root bash\n", "")
        assert sandbox.commands.run("type -p python python3 || echo none").stdout == "none\n"
        with pytest.raises(Exception, match=r"(?i)python"):
            sandbox.run_code("1")
        assert sandbox.run_code("echo $NAME", language="bash").logs.stdout == ["world\n"]


def test_an_image_keeps_its_entrypoint_environment_and_user_through_a_change_in_place(client, namespace):
    container = {"readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1}}
    full_pool(
        namespace, "localhost/shop:1", runtimes=INJECT, allowedImages=["localhost/*"], container=container
    )
    [warm] = node.get("pods", "-n", namespace)
    show = "echo $(id -un) $EDITION $PYTHONHOME $LD_LIBRARY_PATH $KEY ${LC_CTYPE-} $(env | grep ^SANDFLEET)"

    sandbox = claim(client, namespace, image="localhost/shop:2", env_vars={"KEY": "value"})
    assert page(sandbox) == "edition 2, served by shop"
    assert output(sandbox, show) == "shop 2 /broken /broken value"

    sandbox.update(image="localhost/shop:1")
    assert page(sandbox) == "edition 1, served by shop"
    assert output(sandbox, show) == "shop 1 /broken /broken value"

    pod = pod_of(sandbox)
    assert (pod["metadata"]["uid"], pod["status"]["podIP"]) == (warm["metadata"]["uid"], sandbox.ip)
    assert pod["status"]["containerStatuses"][0]["restartCount"] == 2


def test_the_agent_needs_no_libc_no_account_and_no_writable_root(client, namespace):
    security = pools.RESTRICTED | {"runAsUser": 4321, "readOnlyRootFilesystem": True}
    full_pool(namespace, images.BUSYBOX, runtimes=INJECT, container={"securityContext": security})

    assert output(claim(client, namespace), ["id", "-u"]) == "4321"


def test_a_killed_agent_comes_back_and_the_entrypoint_goes_on(client, namespace):
    hooks = {"postStart": {"exec": {"command": ["sh", "-c", "echo ran >> /tmp/hook"]}}}
    full_pool(namespace, "localhost/shop:1", runtimes=INJECT, container={"lifecycle": hooks})
    sandbox = claim(client, namespace, env_vars={"KEY": "value"})
    agent = output(sandbox, "echo $PPID")

    def is_back():
        with suppress(SandfleetError):
            return output(sandbox, "echo $PPID") != agent

    node.kubectl("exec", "-n", namespace, sandbox.name, "--", "sh", "-c", f"kill -KILL {agent}")

    node.wait_for(is_back)
    assert output(sandbox, "echo $KEY $(cat /tmp/hook)") == "value ran"
    assert pod_of(sandbox)["status"]["containerStatuses"][0]["restartCount"] == 0
    assert "The agent ended with code -9" in node.kubectl("logs", "-n", namespace, sandbox.name)


def test_an_image_with_an_agent_of_its_own_leaves_the_port_to_the_injected_one(client, namespace):
    full_pool(namespace, images.SANDBOX, runtimes=INJECT)

    assert output(claim(client, namespace), "cat /proc/$PPID/comm") == "sandfleet-agent"


def test_a_pool_says_why_its_agent_cannot_start(namespace):
    env = [{"name": "SANDFLEET_AGENT_USER", "value": "absent"}]
    pools.apply_pool(namespace, "localhost/shop:1", runtimes=INJECT, container={"env": env})

    def says_why():
        conditions = node.get("sandboxset/pool", "-n", namespace).get("status", {}).get("conditions")
        assert "the sandbox has no user 'absent'" in "".join(c.get("message", "") for c in conditions or ())
        return True

    node.wait_for(says_why)
