"""The firewall in Pods other than the stock pools': without the agent, with CRIU, and of a template."""

import pytest
from e2b import Sandbox, Template

from sandfleet.egress.pod import CONTAINER, TRUST_DIRECTORY
from tests.e2e import images, node, pools
from tests.e2e.internet import hosts
from tests.e2e.internet.attempts import assert_reaches, only, shell, tcp, udp
from tests.e2e.internet.hosts import API, OTHER

DEFAULTS = {"defaults": {"denyOut": ["0.0.0.0/0"], "allowOut": [API]}}


def test_g14_a_pool_without_the_agent_keeps_its_rules_through_a_change_of_image(client, namespace):
    def connects(address):
        line = f"timeout 20 bash -c 'exec 3<> /dev/tcp/{address}/{hosts.ECHO_PORT}' 2> /dev/null; echo $?"
        return node.kubectl(
            "exec", sandbox.name, "-n", namespace, "-c", "main", "--", "sh", "-c", line
        ).strip()

    pools.create_namespace(namespace, "privileged")
    container = {"command": ["sleep", "9999"], "securityContext": {"runAsUser": 0}}
    pools.full_pool(
        namespace, images.DEBIAN, container=container, firewall=DEFAULTS, allowedImages=[images.SANDBOX]
    )

    sandbox = pools.claim(client, namespace, image=images.SANDBOX)

    assert (connects(API), connects(OTHER)) == ("0", "1")
    [sidecar] = pools.pod_of(sandbox)["status"]["initContainerStatuses"]
    assert (sidecar["name"], sidecar["restartCount"]) == (CONTAINER, 0)


def test_g14_the_capabilities_of_criu_do_not_reach_the_firewall(client, e2b, namespace):
    pool = pools.stock_pool(namespace, "criu", "criu-pool.yaml")
    pools.create_namespace(namespace, "privileged")
    node.apply(pool | {"spec": pool["spec"] | {"firewall": {}}})
    pools.wait_until_full(namespace, "criu")
    sandbox = Sandbox.create("criu", timeout=3600, network=only(API))
    shell(sandbox, "sleep 9999 > /dev/null 2>&1 &")
    flush = """python3 -c 'import ctypes; n = ctypes.CDLL("libnftables.so.1")
n.nft_ctx_new.restype = ctypes.c_void_p
print(n.nft_run_cmd_from_buffer(ctypes.c_void_p(n.nft_ctx_new(0)), b"flush ruleset"))'"""

    assert shell(sandbox, flush, "root") == shell(sandbox, f"unshare -Ur {flush}", "root") == "-1"
    ours = client.get(sandbox.sandbox_id)
    ours.pause()
    selector = f"sandfleet.io/sandbox-id={ours.id}"
    node.wait_for(lambda: not node.get("pods", "-n", namespace, "-l", selector))
    ours.resume()

    assert shell(sandbox, "pgrep -c sleep") == "1"
    assert_reaches(sandbox, [tcp(API)], [tcp(OTHER), udp(OTHER)])


@pytest.mark.usefixtures("published")
def test_g14_a_template_has_the_firewall_and_still_trusts_its_own_authority(e2b, namespace):
    pools.create_namespace(namespace, "privileged")
    install = "apt-get update && apt-get install --yes --no-install-recommends sudo"
    key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout /dev/null"
    own = f"openssl req -x509 {key} -subj /CN=Company -out /usr/local/share/ca-certificates/company.crt"
    template = Template().from_image("python:3.11-slim")
    Template.build(template.run_cmd(f"{install} && {own} && update-ca-certificates", user="root"), "own")

    with Sandbox.create("own", network=only(API)) as sandbox:
        assert_reaches(sandbox, [tcp(API)], [tcp(OTHER)])
        files = (f"{TRUST_DIRECTORY}/authority.pem", "/usr/local/share/ca-certificates/company.crt")
        for user, way in (("user", ""), ("root", ""), ("user", "sudo")):
            trusted = shell(sandbox, f"{way} sh -c 'cat $REQUESTS_CA_BUNDLE'", user)
            for file in files:
                assert sandbox.files.read(file).split("\n")[2] in trusted, (user, way, file)
