"""What the real kubectl reads, each of our readers reads alike."""

import json
import ssl
import subprocess
from types import SimpleNamespace

import pytest

from sandfleet.cli.shards.manifests import ManifestError, read_manifest
from sandfleet.devstack.which import which
from sandfleet.kube.credentials import CredentialsError, load_credentials
from sandfleet.kube.inline import Connection, read_kubeconfig
from sandfleet.reflector.model.member_options import PODS_ANNOTATION, MemberOptions
from sandfleet.resources.registration.contexts import endpoint_of
from tests.unit.test_saved_files import KUBECONFIG, MANIFEST
from tests.unit.test_shard_proxy import lock_for

SERVER = "https://127.0.0.1:1"
TABS = {
    "after a colon": lambda text: text.replace(": ", ":\t"),
    "at the end": lambda text: text.replace("\n", "\t\n"),
    "before a comment": lambda text: text.replace("\n", "\t# note\n"),
}
AS_JSON = {
    "current-context": "a",
    "clusters": [{"name": "a", "cluster": {"server": SERVER}}],
    "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
    "users": [{"name": "a", "user": {"token": "hunter2"}}],
}
FORMS = {f"a tab {where}": add(KUBECONFIG).encode() for where, add in TABS.items()} | {
    "JSON with tabs": json.dumps(AS_JSON, indent="\t").encode(),
    "UTF-16": KUBECONFIG.encode("utf-16"),
    "a second document": f"{KUBECONFIG}---\n".encode(),
    "no date": KUBECONFIG.replace("hunter2", "2024-13-45").encode(),
    "no time": KUBECONFIG.replace("hunter2", "12:30").encode(),
    "an equals sign": KUBECONFIG.replace("hunter2", "=").encode(),
    "n for no": KUBECONFIG.replace("    server", "    insecure-skip-tls-verify: n\n    server").encode(),
    "y for yes": KUBECONFIG.replace("    server", "    insecure-skip-tls-verify: y\n    server").encode(),
}


def as_kubectl_reads(paths):
    command = [which("kubectl"), "config", "view", "--raw", "--minify", "--output=json"]
    config = json.loads(subprocess.check_output(command, env={"KUBECONFIG": paths}, timeout=60))
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    return cluster["server"], f"Bearer {user['token']}", cluster.get("insecure-skip-tls-verify", False)


def essence(credentials):
    return credentials.server, credentials.authorization, credentials.tls.verify_mode == ssl.CERT_NONE


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
async def test_a_kubeconfig_means_what_it_means_to_kubectl(form, tmp_path):
    (path := tmp_path / "kubeconfig").write_bytes(form)
    expected = as_kubectl_reads(str(path))
    assert essence(await load_credentials(str(path), None)) == expected
    assert essence(read_kubeconfig(form).credentials()) == expected
    endpoint = endpoint_of(str(path), "a", None)
    assert (endpoint.server, endpoint.insecure) == (expected[0], expected[2])


async def test_of_several_files_the_first_that_names_a_thing_decides(tmp_path):
    other = KUBECONFIG.replace(": a", ": b").replace(":1", ":2")
    for name, text in {"empty": "", "first": KUBECONFIG, "second": other}.items():
        (tmp_path / name).write_text(text)
    for order in (("first", "second"), ("missing", "empty", "second", "first")):
        paths = ":".join(str(tmp_path / name) for name in order)
        assert essence(await load_credentials(paths, None)) == as_kubectl_reads(paths)


@pytest.mark.parametrize("add", TABS.values(), ids=TABS)
def test_tabs_change_nothing_in_other_yaml_either(add):
    assert read_manifest(add(MANIFEST).encode()) == read_manifest(MANIFEST.encode())
    member = SimpleNamespace(annotations={PODS_ANNOTATION: add("nodeSelector:\n  built: 2024-01-31\n")})
    assert MemberOptions.of(member).pods == {"nodeSelector": {"built": "2024-01-31"}}
    lease = add("# é\nmetadata:\n  name: lock\nspec:\n  holderIdentity: me\n")
    write = lock_for("create").rewrite(lease.encode(), "application/yaml")
    assert write == (lease.replace("lock", "lock---one").encode(), True, "me")


def test_manifests_that_were_joined_or_hold_an_escaped_emoji_are_read():
    joined = "---\n".join("\ufeff" + part for part in MANIFEST.split("---\n"))
    assert read_manifest(joined.encode()) == read_manifest(MANIFEST.encode())
    assert read_manifest(json.dumps({"note": "🙂"}).encode()) == [{"note": "🙂"}]


def test_endless_nesting_is_refused_and_crashes_nothing():
    with pytest.raises(CredentialsError, match="not YAML"):
        read_kubeconfig(b"[" * 250_000)
    with pytest.raises(ManifestError, match="nest"):
        read_manifest(b"a: " + b"[" * 250_000)


@pytest.mark.parametrize(
    ("host", "exempt", "is_proxied"),
    [
        ("api.example", "", True),
        ("api.example", "other.example, example", False),
        ("api.example", ".example", False),
        ("api.example", "*.EXAMPLE", False),
        ("api.example", "pi.example,.api.example,api.example:443", True),
        ("api.example", "api.example:6443", False),
        ("api.example", "other,*", False),
        ("192.0.2.1", "192.0.2.0/24", False),
        ("192.0.2.1", "198.51.100.0/24,2001:db8::/32,2.1", True),
        ("[2001:db8::1]", "2001:db8::/32", False),
        ("[2001:db8::1]", "[2001:db8::1]:6443", False),
        ("localhost", "", False),
        ("[::1]", "", False),
    ],
)
def test_a_member_is_reached_through_the_environments_proxy_unless_exempt(
    host, exempt, is_proxied, monkeypatch
):
    for name, value in (("https_proxy", "127.0.0.1:3128"), ("no_proxy", exempt)):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv(name.upper(), value)
    member = {"server": f"https://{host}:6443", "token": b"token"}
    assert Connection(**member).credentials().proxy == ("http://127.0.0.1:3128" if is_proxied else None)
    assert Connection(**member, proxy="http://127.0.0.1:1").credentials().proxy == "http://127.0.0.1:1"
