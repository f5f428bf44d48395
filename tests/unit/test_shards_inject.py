import json

import pytest
import yaml
from typer.testing import CliRunner

from sandfleet.cli.main import app

OPERATOR = """\
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: operator}
spec:
  selector:
    matchLabels: &labels {app: operator}
  template:
    metadata:
      labels: *labels
    spec:
      initContainers: [{name: migrate, image: operator}]
      containers:
        - {name: manager, image: operator, args: [--leader-elect]}
        - {name: logs, image: logs}
"""
SETTINGS = """\
apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
data:
  letter: "y"
  number: "1e3"
  time: 12:30
  day: 2026-01-02
  mode: 0644
  script: |
    echo é
    exit
"""
KUBECONFIG = "/var/run/shard-proxy/kubeconfig"


def inject(manifest, *options, expect=0):
    result = CliRunner().invoke(app, ["shards", "inject", "--image", "sandfleet:1", *options], input=manifest)
    assert result.exit_code == expect, result.output
    assert isinstance(result.exception, SystemExit | None)
    assert not (expect and result.stdout)
    return result.stderr if expect else result.stdout


def pod_of(manifest):
    return yaml.safe_load(manifest)["spec"]["template"]


def test_the_proxy_becomes_a_sidecar_and_the_operator_is_pointed_at_it():
    injected = inject(OPERATOR, "--container", "manager", "--kubeconfig-flag")
    pod = pod_of(injected)
    (step, proxy), (manager, logs) = pod["spec"]["initContainers"], pod["spec"]["containers"]
    assert pod["metadata"]["labels"] == {"app": "operator", "ctrlmesh.kusionstack.io/enable-proxy": "true"}
    assert yaml.safe_load(injected)["spec"]["selector"] == {"matchLabels": {"app": "operator"}}
    assert (proxy["image"], proxy["restartPolicy"]) == ("sandfleet:1", "Always")
    assert manager["args"] == ["--leader-elect", f"--kubeconfig={KUBECONFIG}"]
    assert {"name": "KUBECONFIG", "value": KUBECONFIG} in manager["env"]
    assert (step, logs) == ({"name": "migrate", "image": "operator"}, {"name": "logs", "image": "logs"})


def test_injecting_again_changes_only_what_the_options_change():
    once = inject(f"{SETTINGS}---\n{OPERATOR}", "--kubeconfig-flag")
    assert inject(once, "--kubeconfig-flag") == once
    assert inject(once, "--image", "sandfleet:2") == once.replace("sandfleet:1", "sandfleet:2")


def test_other_documents_keep_each_value_as_it_was_written():
    assert inject(f"---\n{SETTINGS}---\n---\n{OPERATOR}").startswith(f"{SETTINGS}---\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_gives_the_same(tmp_path, encoding):
    manifest = f"{SETTINGS}---\n{OPERATOR}"
    (tmp_path / "operator.yaml").write_bytes(manifest.replace("\n", "\r\n").encode(encoding))
    assert inject("", str(tmp_path / "operator.yaml")) == inject(manifest)


def test_a_json_list_is_a_manifest_too():
    listed = json.dumps({"kind": "List", "items": [yaml.safe_load(OPERATOR)]}, indent="\t")
    assert yaml.safe_load(inject(listed))["items"] == [yaml.safe_load(inject(OPERATOR))]


def test_one_of_several_workloads_has_to_be_named():
    both = f"{OPERATOR}---\n{OPERATOR.replace('{name: operator}', '{name: database}')}"
    assert "StatefulSet operator, StatefulSet database" in inject(both, expect=1)
    assert "no workload is named other" in inject(both, "--name", "other", expect=1)
    operator, database = inject(both, "--name", "operator").split("---\n")
    assert ("shard-proxy" in operator, "shard-proxy" in database) == (True, False)


def test_every_obstacle_is_named_at_once():
    workload = yaml.safe_load(OPERATOR)
    spec = workload["spec"]["template"]["spec"]
    spec |= {"hostNetwork": True, "automountServiceAccountToken": False}
    spec["volumes"] = [{"name": "shard-proxy", "secret": {}}]
    spec["containers"][1] |= {"name": "shard-proxy", "ports": [{"containerPort": 5443}]}
    spec["containers"][0] |= {
        "args": ["--kubeconfig", "/etc/own"],
        "env": [{"name": "KUBECONFIG", "value": "/etc/own"}],
        "volumeMounts": [{"name": "own", "mountPath": "/var/run/shard-proxy/"}],
    }
    lines = inject(yaml.safe_dump(workload), "--container", "manager", "--container", "x", expect=1)
    causes = ["hostNetwork", "automountServiceAccountToken", "no container named x", "another volume"]
    causes += ["another container", "port 5443", "sets KUBECONFIG", "--kubeconfig of its own", "mounts own"]
    for line, cause in zip(lines.splitlines(), causes, strict=True):
        assert line.startswith("error: StatefulSet operator: ")
        assert cause in line


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        ("", "has no StatefulSet"),
        ("just text", "document 1 is not a Kubernetes object"),
        ("a: b\npassword: [hunter2", "not YAML: line 2"),
        ("a: !!int hunter2", "wrongly tagged"),
        (b"\xff\x00", "neither UTF-8"),
        ("&a [*a]", "contains itself"),
        ("apiVersion: v1\nkind: Pod\nspec: {containers: 3}", "containers must be a list"),
        ("apiVersion: v1\nkind: Pod\nspec: {containers: [3]}", "each of containers must be a mapping"),
        ("apiVersion: v1\nkind: Pod\nmetadata: 3", "metadata must be a mapping"),
        ("apiVersion: v1\nkind: Pod", "it has no containers"),
    ],
)
def test_a_bad_manifest_is_refused_without_quoting_it(manifest, cause):
    message = inject(manifest, expect=1)
    assert cause in message
    assert "hunter2" not in message


def test_a_missing_file_and_bad_options_are_named(tmp_path):
    assert "No such file" in inject("", str(tmp_path / "none.yaml"), expect=1)
    message = inject(OPERATOR, "--port", "5441", "--nats-secret", "Not_A_Name", expect=2)
    assert "must differ" in message
    assert "--nats-secret must" in message


def test_the_proxy_alone_gets_the_files_for_nats():
    options = ("--nats-ca-key", "ca.crt", "--nats-credentials-key", "proxy.creds")
    spec = pod_of(inject(OPERATOR, *options))["spec"]
    proxy = spec["initContainers"][-1]
    env = {each["name"]: each.get("value") for each in proxy["env"]}
    [volume] = [each for each in spec["volumes"] if "secret" in each]
    [folder] = [each["mountPath"] for each in proxy["volumeMounts"] if each["name"] == volume["name"]]

    assert [each["key"] for each in volume["secret"]["items"]] == ["ca.crt", "proxy.creds"]
    assert env["SANDFLEET_NATS_CA_FILE"] == f"{folder}/ca.crt"
    assert env["SANDFLEET_NATS_CREDENTIALS_FILE"] == f"{folder}/proxy.creds"
    assert volume["name"] not in json.dumps(spec["containers"])
