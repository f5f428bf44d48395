import base64
import socket
import ssl
import threading

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.kube import CredentialsError
from sandfleet.kube.credentials import load_credentials
from sandfleet.kube.inline import Connection, read_kubeconfig
from sandfleet.resources.certificates import self_signed

SECRET = "hunter2"


def kubeconfig(cluster=(), user=(), **top):
    config = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": "https://127.0.0.1:1", **dict(cluster)}}],
        "users": [{"name": "a", "user": {"token": SECRET, **dict(user)}}],
    }
    return yaml.safe_dump(config | top)


def pair(name):
    return tuple(pem.encode() for pem in self_signed(name))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (kubeconfig(user={"exec": {"command": SECRET}}), "exec runs a program"),
        (kubeconfig(user={"auth-provider": {"name": "oidc"}}), "auth-provider"),
        (kubeconfig(user={"client-key": f"/{SECRET}"}), "client-key names a file"),
        (kubeconfig(user={"as": "admin"}), "impersonates"),
        (kubeconfig(cluster={"certificate-authority": "/ca"}), "--flatten"),
        (kubeconfig(cluster={"certificate-authority-data": f"{SECRET}!"}), "not base64"),
        (kubeconfig(cluster={"certificate-authority-data": "aHVudGVyMg=="}), "not a PEM certificate"),
        (kubeconfig(cluster={"server": "http://127.0.0.1:1"}), "must be https://"),
        (kubeconfig(cluster={"server": "127.0.0.1:6443"}), "must be a URL"),
        (kubeconfig(cluster={"proxy-url": f"http://me:{SECRET}@127.0.0.1:1?"}), "proxy-url must be"),
        (kubeconfig(user={"token": f"{SECRET}\r\nX: y"}), "printable ASCII"),
        (kubeconfig(user={"token": None}), "give a token"),
        (kubeconfig(user={"client-certificate-data": "aHVudGVyMg=="}), "given together"),
        (kubeconfig(**{"current-context": "b"}), "no context that its current-context names"),
        (base64.b64encode(kubeconfig().encode()).decode(), "encoded twice"),
        ("[" * 5000, "not YAML"),
        (f"token: !!bool {SECRET}", "not YAML"),
        (kubeconfig(cluster={"tls-server-name": ".kubernetes.default"}), "tls-server-name"),
        (kubeconfig(cluster={"server": "https://a..b"}), "must be a URL"),
    ],
    ids=lambda value: value[:30] if len(value) < 50 else "",
)
def test_a_kubeconfig_that_cannot_be_used_names_the_cause_and_quotes_no_value(text, cause):
    with pytest.raises(CredentialsError, match=cause) as refusal:
        read_kubeconfig(text.encode()).credentials()
    assert SECRET not in str(refusal.value)


def test_a_kubeconfig_means_the_same_however_it_was_saved_and_also_with_a_proxy():
    text = kubeconfig(cluster={"proxy-url": "http://127.0.0.1:3128"})
    without_current = text.replace("current-context: a\n", "")
    forms = (text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16"), without_current.encode())
    assert {read_kubeconfig(form) for form in forms} == {read_kubeconfig(text.encode())}
    assert read_kubeconfig(text.encode()).credentials().tls.verify_mode == ssl.CERT_REQUIRED


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "user", "a"]), inner)
    ),
    max_leaves=4,
)


@given(
    cluster=st.dictionaries(st.sampled_from(["server", "certificate-authority-data", "proxy-url"]), ANYTHING),
    top=st.dictionaries(st.sampled_from(["current-context", "contexts", "users"]), ANYTHING, max_size=1),
)
def test_whatever_its_fields_hold_a_kubeconfig_is_read_or_refused(cluster, top):
    try:
        connection = read_kubeconfig(kubeconfig(cluster, **top).encode())
    except CredentialsError as error:
        assert SECRET not in str(error)
    else:
        assert connection.token == SECRET.encode()


def test_a_client_certificate_is_presented_and_a_key_of_another_is_refused(tmp_path):
    (server_cert, server_key), (cert, key) = pair("server"), pair("client")
    (tmp_path / "server.pem").write_bytes(server_cert + server_key)
    serving = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cadata=cert.decode())
    serving.load_cert_chain(tmp_path / "server.pem")
    serving.verify_mode = ssl.CERT_REQUIRED
    tls = Connection(server="https://localhost", ca=server_cert, cert=cert, key=key).credentials().tls
    near, far = socket.socketpair()
    accepted = []
    server = threading.Thread(target=lambda: accepted.append(serving.wrap_socket(far, server_side=True)))
    server.start()

    with tls.wrap_socket(near, server_hostname="localhost"):
        server.join()

    with accepted[0]:
        assert accepted[0].getpeercert()["subject"] == ((("commonName", "client"),),)
    with pytest.raises(CredentialsError, match="belong together"):
        Connection(server="https://localhost", cert=cert, key=server_key).credentials()


async def test_our_own_kubeconfig_is_not_quoted_either_when_an_entry_is_malformed(tmp_path):
    (tmp_path / "config").write_text(kubeconfig(users=[{"name": "a", "token": SECRET}]))
    with pytest.raises(CredentialsError, match="cannot load kubeconfig") as refusal:
        await load_credentials(str(tmp_path / "config"), None)
    assert SECRET not in str(refusal.value)
