"""Manifests, kubeconfigs and claim bodies, as editors on other systems save them."""

import pytest

from sandfleet.cli.shards.manifests import read_manifest
from sandfleet.kube import CredentialsError
from sandfleet.kube.credentials import load_credentials
from sandfleet.kube.inline import read_kubeconfig
from sandfleet.messages.requests import ClaimRequest

CLAIM = '{\n  "id": "job",\n  "pool": "python",\n  "annotations": {"note": "café"}\n}\n'
MANIFEST = "kind: StatefulSet\nmetadata:\n  name: operator\n---\nkind: Service\n"
KUBECONFIG = """current-context: a
clusters:
- name: a
  cluster:
    server: https://127.0.0.1:1
contexts:
- name: a
  context: {cluster: a, user: a}
users:
- name: a
  user:
    token: hunter2
"""
SAVINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n"),
    "wide gaps": lambda text: text.replace(": ", ":    "),
    "no last line end": str.rstrip,
}


@pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)
async def test_how_it_was_saved_changes_nothing(save, tmp_path):
    claim = ClaimRequest.parse(save(CLAIM).encode())
    assert (claim.id, claim.pool, claim.annotations) == ("job", "python", {"note": "café"})
    assert read_manifest(save(MANIFEST).encode()) == [
        {"kind": "StatefulSet", "metadata": {"name": "operator"}},
        {"kind": "Service"},
    ]
    (path := tmp_path / "kubeconfig").write_bytes(save(KUBECONFIG).encode())
    for found in (await load_credentials(str(path), None), read_kubeconfig(path.read_bytes()).credentials()):
        assert (found.server, found.authorization) == ("https://127.0.0.1:1", "Bearer hunter2")


@pytest.mark.parametrize(
    ("text", "cause"), [(KUBECONFIG.replace("    token", "\ttoken"), "not YAML at line 12"), ("", "empty")]
)
async def test_a_broken_kubeconfig_is_explained_and_not_quoted(text, cause, tmp_path):
    (path := tmp_path / "kubeconfig").write_text(text)
    with pytest.raises(CredentialsError, match=cause) as refusal:
        await load_credentials(str(path), None)
    assert "hunter2" not in str(refusal.value)
