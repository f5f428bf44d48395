"""Pools of our own sandbox image."""

import json

import pytest
import yaml
from e2b_code_interpreter import Sandbox

from sandfleet.client import Client, SandfleetError
from tests.e2e import images, node, pools, release
from tests.e2e.places import REPOSITORY
from tests.e2e.pools import AGENT_PROBE, claim, full_pool, output, pod_of

WITH_AGENT = {"agent": {}, "container": {"readinessProbe": AGENT_PROBE}}


def example_pool(namespace):
    """As the docs give it, but for the image's registry."""
    pool = yaml.safe_load((REPOSITORY / "deploy/examples/sandbox-pool.yaml").read_text())
    pool["metadata"]["namespace"] = namespace
    pool["spec"]["template"]["spec"]["containers"][0]["image"] = images.SANDBOX
    node.apply(pool)
    pools.wait_until_full(namespace, pool["metadata"]["name"])
    return pool["metadata"]["name"]


def test_a_claim_takes_a_warm_container_the_pool_refills_and_a_release_ends_it(client, namespace):
    full_pool(namespace, images.SANDBOX, replicas=2, **WITH_AGENT)
    warm = {pod["metadata"]["name"] for pod in node.get("pods", "-n", namespace)}

    sandbox = claim(client, namespace, env_vars={"KEY": "value"})

    assert sandbox.name in warm
    assert output(sandbox, "echo $(id -un) $PWD $HOSTNAME $KEY") == f"user /home/user {sandbox.name} value"
    assert output(sandbox, "git init -q repo && ls repo/.git/HEAD") == "repo/.git/HEAD"
    assert output(sandbox, "ls /var/run/secrets 2> /dev/null || echo no token") == "no token"
    node.wait_for(lambda: len(node.get("pods", "-n", namespace)) == 3)
    sandbox.release()
    node.kubectl("wait", "--for=delete", "--timeout=100s", f"pod/{sandbox.name}", "-n", namespace)


def test_the_e2b_sdk_runs_commands_files_and_code_through_the_gateway(e2b, namespace):
    assert example_pool(namespace) == "base"

    with Sandbox.create("base", envs={"NAME": "world"}) as sandbox:
        assert sandbox.commands.run("echo Hello, $NAME").stdout == "Hello, world\n"
        sandbox.files.write("numbers.txt", "1 2 3")
        assert sandbox.run_code("sum(map(int, open('numbers.txt').read().split()))").text == "6"
        assert sandbox.commands.run("test -w $(dirname $(which pip)) && echo yes").stdout == "yes\n"
        [*_, metric] = sandbox.get_metrics()
        assert metric.mem_total > metric.mem_used > 0


def test_an_agent_that_is_root_acts_as_user_unless_asked_for_root(e2b, namespace):
    pools.allow_root(namespace)
    container = {"readinessProbe": AGENT_PROBE, "securityContext": {"runAsUser": 0}}
    full_pool(namespace, images.SANDBOX, agent={}, container=container)

    with Sandbox.create("pool") as sandbox:
        sandbox.files.write("mine", "")
        assert sandbox.commands.run("echo $(id -un) $(stat -c %U mine)").stdout == "user user\n"
        assert sandbox.commands.run("id -un", user="root").stdout == "root\n"


def test_a_pause_of_volumes_frees_the_pod_and_a_resume_brings_back_the_volume_alone(client, namespace):
    sandbox = claim(client, namespace, example_pool(namespace), env_vars={"KEY": "value"})
    output(sandbox, "echo kept > file && echo lost > /tmp/file")
    before = pod_of(sandbox)["metadata"]["uid"]

    sandbox.pause(mode="volumes")
    node.kubectl("wait", "--for=delete", "--timeout=100s", f"pod/{sandbox.name}", "-n", namespace)
    sandbox.resume()

    assert pod_of(sandbox)["metadata"]["uid"] != before
    assert output(sandbox, "echo $KEY $(cat file /tmp/file 2> /dev/null)") == "value kept"
    sandbox.release()
    node.kubectl("wait", "--for=delete", "--timeout=100s", f"pvc/home-{sandbox.name}", "-n", namespace)


def test_an_image_that_cannot_be_pulled_fails_the_claim_with_the_cause(client, namespace):
    full_pool(namespace, images.SANDBOX, allowedImages=["localhost/*"], **WITH_AGENT)

    with pytest.raises(SandfleetError, match=r"ErrImagePull|ImagePullBackOff") as failure:
        claim(client, namespace, image="localhost/absent:1")

    assert failure.value.code == "setup_failed"


def test_a_new_tenant_claims_once_the_bundled_nats_has_taken_it_up(namespace):
    full_pool(namespace, images.SANDBOX, **WITH_AGENT)

    printed = release.sandfleet("owners", "add", "tenant", f"--namespaces={namespace}", seconds=300)

    [url] = [line.partition("=")[2].strip("'") for line in printed.splitlines() if "NATS_URL=" in line]
    with Client(url, owner="tenant") as tenant, claim(tenant, namespace) as sandbox:
        assert output(sandbox, "id -un") == "user"


def test_the_doctor_finds_nothing_wrong_and_search_serves_from_postgresql(namespace, tmp_path):
    node.kubectl("create", "configmap", "needle", "-n", namespace)
    (tmp_path / "ca.crt").write_text(release.secret("sandfleet-search-tls")["tls.crt"])
    search = (
        f"--server=https://{release.address('search', 8443)}/apis/clusterpedia.io/v1beta1/resources",
        *(f"--certificate-authority={tmp_path}/ca.crt", "--tls-server-name=sandfleet-search"),
    )

    found = node.wait_for(lambda: node.kubectl(*search, "get", "cm/needle", "-n", namespace, "-o", "json"))

    assert json.loads(found)["metadata"]["annotations"]["shadow.clusterpedia.io/cluster-name"] == "hub"
    release.sandfleet("doctor")
