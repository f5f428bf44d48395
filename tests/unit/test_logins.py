"""The ways to prove who we are, other than a token in a kubeconfig."""

import base64
import json
import ssl
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from sandfleet.devstack.which import which
from sandfleet.kube import CredentialsError, exec_plugin
from sandfleet.kube.credentials import load_credentials
from sandfleet.resources.certificates import self_signed
from sandfleet.runtime import event_loop
from tests.unit.test_inline_credentials import kubeconfig

VERSION = "client.authentication.k8s.io/v1"
TELLS_WHAT_IT_GOT = """
import json, os, sys
spec = json.loads(os.environ["KUBERNETES_EXEC_INFO"])["spec"]
token = f"{sys.argv[1]},{os.environ['REGION']},{spec['cluster']['server']}"
print(json.dumps({"status": {"token": token, **json.loads(os.environ["PAIR"])}}))
"""


def saved(directory, **user):
    (directory / "config").write_text(kubeconfig(user={"token": None, **user}))
    return str(directory / "config")


async def test_in_a_pod_its_own_api_server_is_reached_without_the_proxy(tmp_path, monkeypatch):
    for name, text in (("TOKEN", "mine\n"), ("CERT", self_signed("hub")[0])):
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(
            f"kubernetes.aio.config.incluster_config.SERVICE_{name}_FILENAME", tmp_path / name
        )
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "fd00::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:1")
    first = await load_credentials(None, None)
    assert (first.server, first.authorization, first.proxy) == ("https://[fd00::1]:443", "bearer mine", None)
    assert (await load_credentials(None, None)).tls is first.tls


def test_a_plugin_beside_its_kubeconfig_gets_its_arguments_variables_and_cluster(tmp_path):
    (tmp_path / "plugin").write_text(f"#!{sys.executable}{TELLS_WHAT_IT_GOT}")
    (tmp_path / "plugin").chmod(0o700)
    pair = json.dumps(dict(zip(("clientCertificateData", "clientKeyData"), self_signed("me"), strict=True)))
    variables = [{"name": "REGION", "value": "north"}, {"name": "PAIR", "value": pair}]
    plugin = {"command": "./plugin", "args": ["login"], "env": variables, "provideClusterInfo": True}
    path = saved(tmp_path, exec={"apiVersion": VERSION, **plugin})

    async def check():
        assert (await load_credentials(path, None)).authorization == "Bearer login,north,https://127.0.0.1:1"

    event_loop.run(check())


@pytest.mark.parametrize(
    ("plugin", "cause"),
    [
        ({"command": "sleep", "args": ["600"]}, "sleep did not finish in"),
        ({"command": "./absent", "installHint": "Install it"}, "absent cannot be run: .* Install it"),
    ],
)
def test_a_plugin_that_hangs_or_is_missing_is_named(plugin, cause, tmp_path, monkeypatch):
    for limit in ("PLUGIN_SECONDS", "INTERACTIVE_SECONDS"):
        monkeypatch.setattr(exec_plugin, limit, 0.5)
    with pytest.raises(CredentialsError, match=cause):
        event_loop.run(load_credentials(saved(tmp_path, exec={"apiVersion": VERSION, **plugin}), None))


async def test_a_token_file_and_an_oidc_provider_give_their_tokens(tmp_path):
    token = f"a.{base64.b64encode(b'{ }').decode()}.c"
    (tmp_path / "token").write_text(f"{token}\n")
    for user in ({"tokenFile": "token"}, {"auth-provider": {"name": "oidc", "config": {"id-token": token}}}):
        assert (await load_credentials(saved(tmp_path, **user), None)).authorization == f"Bearer {token}"


def sent_by_kubectl(config, certificate, key):
    sent = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            sent.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        there = (f"--server=https://127.0.0.1:{server.server_port}", f"--certificate-authority={certificate}")
        command = [which("kubectl"), "get", "--raw=/", *there]
        try:
            subprocess.run(command, env={"KUBECONFIG": config}, check=True, timeout=60)
        finally:
            server.shutdown()
    return sent[-1]


ANSWER = json.dumps({"apiVersion": VERSION, "kind": "ExecCredential", "status": {"token": "plugin"}})
PLUGIN = {"apiVersion": VERSION, "command": "/bin/echo", "args": [ANSWER], "interactiveMode": "Never"}


@pytest.mark.parametrize(
    "user",
    [
        {"token": "inline", "tokenFile": "token"},
        {"token": "inline", "exec": PLUGIN},
        {"exec": PLUGIN},
        {"tokenFile": "token", "exec": PLUGIN},
        {"username": "me", "password": "mine", "exec": PLUGIN},
        {"client-certificate": "crt", "client-key": "key", "exec": PLUGIN},
        {"client-certificate": "crt", "client-key": "key", "token": "inline"},
    ],
    ids="+".join,
)
async def test_of_several_credentials_we_send_the_one_that_kubectl_sends(user, tmp_path):
    for name, text in zip(("token", "crt", "key"), ("filed\n", *self_signed("hub")), strict=True):
        (tmp_path / name).write_text(text)
    config = saved(tmp_path, **user)
    ours = (await load_credentials(config, None)).authorization
    assert ours == sent_by_kubectl(config, tmp_path / "crt", tmp_path / "key")
