"""`sandfleet install` also runs against members, so its errors do not name the hub."""

from typer.testing import CliRunner

from sandfleet.cli.install import command
from sandfleet.kube import Forbidden

KUBECONFIG = """
current-context: member
contexts: [{name: member, context: {cluster: member, user: member}}]
clusters: [{name: member, cluster: {server: "https://127.0.0.1:1"}}]
users: [{name: member, user: {token: unused}}]
"""


def test_a_refusal_is_shown_as_the_api_server_gave_it(tmp_path, monkeypatch):
    async def refuse(_):
        raise Forbidden("cannot create CRDs")

    monkeypatch.setattr(command, "install_crds", refuse)
    (tmp_path / "config").write_text(KUBECONFIG)
    result = CliRunner().invoke(command.app, ["install", "--kubeconfig", str(tmp_path / "config")])
    assert (result.exit_code, result.output) == (1, "error: cannot create CRDs\n")
