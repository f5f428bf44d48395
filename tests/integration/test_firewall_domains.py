"""The firewall's name server, proxy and headers, with real clients in the test's own network namespaces."""

import contextlib
import http.client
import json
import os
import socket
import ssl
import subprocess
import sys

import dns.edns
import dns.message
import dns.query
import dns.rcode
import dns.rrset
import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from sandfleet.egress import pod
from tests.support.firewall_lab import (
    OTHER,
    PRIVATE,
    PUBLIC,
    PUBLIC_6,
    RESOLVER,
    SEARCH_DOMAIN,
    SECONDS,
    TCP,
    UDP,
    Lab,
    allow,
    deny,
)
from tests.support.lab_servers import AUTHORITY, MEBIBYTE, STRANGER, NameServer, WebServer

API = "api.example.test"
SECRET = "Bearer s3cr3t-value"
HEADERS = {API: {"Authorization": SECRET}}
OPEN = []


def only(*domains, addresses=()):
    return [allow(*addresses, domains=list(domains)), deny("0.0.0.0/0")]


@pytest.fixture(scope="module")
def running_lab(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lab")
    public = directory / "public.pem"
    public.write_bytes(AUTHORITY.certificate())
    with Lab(directory, {"SSL_CERT_FILE": str(public)}) as lab:
        lab.dns, lab.web = NameServer(), WebServer(directory)
        with lab.dns.serving(lab), lab.dns.serving(lab, OTHER), lab.web.serving(lab):
            yield lab
    assert "s3cr3t" not in lab.log.read_text()
    assert all(json.loads(line)["level"] == "info" for line in lab.log.read_text().splitlines())


@pytest.fixture
def lab(running_lab):
    running_lab.denials()
    running_lab.dns.queries.clear()
    running_lab.web.requests.clear()
    return running_lab


def denied(lab, wait=0):
    denials = lab.denials(wait=wait)["denials"]
    return {(each["protocol"], each.get("host"), each["source"]) for each in denials}


def run(lab, *command):
    bundle = str(lab.trust / pod.BUNDLE_FILE)
    variables = {
        "PATH": os.environ["PATH"],
        "SSL_CERT_FILE": bundle,
        "CURL_CA_BUNDLE": bundle,
        "NODE_EXTRA_CA_CERTS": str(lab.trust / pod.AUTHORITY_FILE),
    }
    return subprocess.run(lab.user(*command), env=variables, capture_output=True, timeout=SECONDS)


def curl(lab, *arguments):
    """What it printed, with its errors."""
    done = run(lab, "curl", "-q", "-sS", *arguments)
    return (done.stdout + done.stderr).decode()


def dial(lab, name=None, address=PUBLIC):
    """With a name it speaks TLS."""
    connection = lab.pod.connect(address, 443 if name else 80)
    if not name:
        return connection
    context = ssl.create_default_context(cafile=lab.trust / pod.AUTHORITY_FILE)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context.wrap_socket(connection, server_hostname=name)


def head(host=API, *fields, line="GET /"):
    return "\r\n".join((f"{line} HTTP/1.1", f"Host: {host}", *fields, "", "")).encode()


def ask(connection, request):
    """The status and the body."""
    connection.sendall(request)
    response = http.client.HTTPResponse(connection, method=request.split()[0].decode())
    response.begin()
    return response.status, response.read().decode()


def echo(connection, request):
    status, body = ask(connection, request)
    assert status == 200, body
    return json.loads(body)


def values(request, name="authorization"):
    return [value for key, value in request["headers"] if key.replace("_", "-") == name]


def receive_until(connection, end):
    received = b""
    while end not in received:
        data = connection.recv(2**16)
        assert data, received
        received += data
    return received


def is_ended(connection):
    with contextlib.suppress(ConnectionError, ssl.SSLError):
        return not connection.recv(1)
    return True


def query(lab, message, kind=UDP, server=RESOLVER):
    with lab.pod.connect(server, 53, kind) as connection:
        connection.setblocking(False)
        exchange = dns.query.udp if kind == UDP else dns.query.tcp
        return exchange(message, server, SECONDS, sock=connection)


def addresses(lab, name, **options):
    response = query(lab, dns.message.make_query(name, "A"), **options)
    found = [record.address for records in response.answer for record in records]
    return found or dns.rcode.to_text(response.rcode())


def test_g14_nothing_but_an_allowed_name_leaves_a_closed_sandbox_through_dns(lab):
    stuffed = dns.message.make_query(
        "aPi.ExAmPlE.tEsT", "A", want_dnssec=True, options=[dns.edns.GenericOption(65001, b"stolen")]
    )
    stuffed.additional.append(dns.rrset.from_text("stolen.test.", 1, "IN", "TXT", "stolen"))
    lab.push(OPEN)
    query(lab, stuffed)
    assert [wire.count(b"stolen") for _, wire in lab.dns.queries] == [3]

    lab.dns.queries.clear()
    lab.push(only(API, "*.wild.test"))
    ids = set()
    for stuffed.id, kind, server in ((1, UDP, RESOLVER), (2, TCP, RESOLVER), (3, UDP, OTHER)):
        assert query(lab, stuffed, kind, server).answer[0][0].address == PUBLIC
        ids.add(stuffed.id.to_bytes(2))
        for name in ("stolen.test", f"stolen.{API}", "wild.test", r"stolen\.wild.test", r"\000.wild.test"):
            assert addresses(lab, name, kind=kind, server=server) == "NXDOMAIN"
    for kind, family in (("TXT", "IN"), ("TYPE4242", "IN"), ("ANY", "IN"), ("A", "CH")):
        response = query(lab, dns.message.make_query(API, kind, family))
        assert (response.rcode(), response.answer) == (dns.rcode.NOERROR, [])
    stuffed.question.append(dns.message.make_query("stolen.test", "A").question[0])
    with lab.pod.connect(RESOLVER, 53, UDP) as connection:
        for wire in (b"", b"stolen", b"\xff" * 4000, stuffed.to_wire()):
            connection.send(wire)
        assert dns.message.from_wire(connection.recv(512)).rcode() == dns.rcode.REFUSED
    # The proxy looks names up too.
    with pytest.raises(ssl.SSLError, match="ACCESS_DENIED"):
        dial(lab, "stolen.sni.test")
    with dial(lab) as connection:
        assert ask(connection, head("stolen.host.test"))[0] == 403

    clean = {(RESOLVER, dns.message.make_query(API, kind).to_wire()[2:]) for kind in ("A", "AAAA")}
    assert {(server, wire[2:]) for server, wire in lab.dns.queries} == clean
    assert {wire[:2] for _, wire in lab.dns.queries} - ids
    assert ("dns", "stolen.test", "denyOut") in denied(lab)


def test_allowed_names_resolve_and_search_domains_make_no_noise(lab):
    lab.push(only("*.example.test"))
    script = """
import socket
for name in ("alias.example.test", "six.example.test", "missing.example.test", "pypi.test"):
    try:
        print(*{each[4][0] for each in socket.getaddrinfo(name, 443)})
    except socket.gaierror as error:
        print(error.errno == socket.EAI_NONAME)
"""
    assert lab.run(script).split() == [PUBLIC, PUBLIC_6, "True", "True"]
    assert lab.dns.names() == {"alias.example.test", "six.example.test", "missing.example.test"}
    assert denied(lab) == {("dns", "pypi.test", "denyOut")}
    # A name that really is in a search domain is reported, after any attempt above would have been.
    assert addresses(lab, f"database.{SEARCH_DOMAIN}") == "NXDOMAIN"
    assert denied(lab, wait=10) == {("dns", f"database.{SEARCH_DOMAIN}", "denyOut")}

    assert len(addresses(lab, "large.example.test")) == 16
    assert addresses(lab, "cached.example.test") == addresses(lab, "cached.example.test") == [PUBLIC]
    assert sum(b"cached" in wire and wire.endswith(b"\0\1\0\1") for _, wire in lab.dns.queries) == 1
    lab.push(only(API))
    assert addresses(lab, "cached.example.test") == "NXDOMAIN"


def test_a_port_that_has_asked_the_resolver_while_open_gets_answers_once_closed(lab):
    def is_known(name):
        asker.send(dns.message.make_query(name, "A").to_wire())
        return bool(dns.message.from_wire(asker.recv(512)).answer)

    with lab.pod.connect(RESOLVER, 53, UDP) as asker:
        for chain, is_open in ((OPEN, True), (only(API), False)) * 2:
            lab.push(chain)
            assert (is_known(API), is_known("other.test")) == (True, is_open)


def test_g14_an_owners_name_servers_are_asked_only_where_the_administrator_allows(lab):
    lab.push(only(API), dnsServers=[OTHER])
    assert addresses(lab, API) == [PUBLIC]
    assert {server for server, wire in lab.dns.queries if b"api" in wire} == {OTHER}

    lab.push(only("*.example.test"), dnsServers=[PRIVATE])
    assert addresses(lab, "new.example.test") == "SERVFAIL"
    lab.push([deny(OTHER, source="policy")], only("*.example.test"), dnsServers=[OTHER])
    assert addresses(lab, "new.example.test") == "SERVFAIL"
    assert "new.example.test" not in lab.dns.names()
    assert denied(lab) == {("udp", None, "boundary"), ("udp", None, "policy")}


def test_an_open_sandbox_whose_queries_are_redirected_gets_every_type(lab):
    lab.push(OPEN)
    response = query(lab, dns.message.make_query("text.example.test", "TXT"), server=PRIVATE)
    assert response.answer[0][0].strings == (b"hello",)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_g14_a_domain_is_reached_only_at_its_own_public_addresses(lab, scheme):
    port, refusal = (80, "is denied by") if scheme == "http" else (443, "alert access denied")

    def fetch(name, address):
        return curl(lab, "--resolve", f"{name}:{port}:{address}", f"{scheme}://{name}/")

    lab.push(OPEN)
    assert (
        json.loads(fetch(API, OTHER))["address"] == json.loads(fetch("other.test", OTHER))["address"] == OTHER
    )

    lab.push(only("*.example.test"))
    lab.web.requests.clear()
    assert json.loads(curl(lab, f"{scheme}://alias.example.test/"))["address"] == PUBLIC
    assert json.loads(curl(lab, f"{scheme}://six.example.test/"))["address"] == PUBLIC_6
    assert json.loads(fetch(API, OTHER))["address"] == PUBLIC
    assert json.loads(fetch("mixed.example.test", OTHER))["address"] == PUBLIC
    inward = [f"{label}.example.test" for label in ("private", "loopback", "mapped")]
    for name in ("other.test", "example.test", *inward):
        assert refusal in fetch(name, PUBLIC)
    assert refusal in curl(lab, f"{scheme}://{PUBLIC}/")
    assert "internal error" in (said := fetch("missing.example.test", PUBLIC)) or "no address" in said
    assert len(lab.web.requests) == 4
    assert denied(lab) == {
        *(("tcp", name, "denyOut") for name in ("other.test", "example.test", None)),
        *(("tcp", name, "boundary") for name in inward),
    }


def test_g14_each_request_of_a_connection_is_judged_and_none_is_smuggled(lab):
    lab.push(only("*.example.test"), headers=HEADERS)
    with dial(lab) as connection:
        first, second = echo(connection, head()), echo(connection, head("API.example.test.:80"))
        assert first["peer"] == second["peer"] and not values(first)
        assert echo(connection, head("six.example.test"))["address"] == PUBLIC_6
        assert echo(connection, head(line=f"GET http://{API}/x"))["path"] == "/x"
        upgrade = head(API, "Connection: Upgrade, Host", "Upgrade: h2c", line="GET /upgrade")
        assert echo(connection, upgrade)["headers"] == [["host", API]]
        said = f"Sandfleet's firewall: other.test ({PUBLIC}) is denied by denyOut.\n"
        assert ask(connection, head("other.test")) == (403, said)

    lab.web.requests.clear()
    for status, request in (
        (400, head(line="GET http://other.test/")),
        (400, head(line=f"GET http://{API}@other.test/")),
        (400, head(API, "Host: other.test")),
        (400, head(API, "Content-Length: 4", "Transfer-Encoding: chunked", line="POST /")),
        (400, head(API, "Content-Length: 4", "Content-Length: 5", line="POST /")),
        (400, head(API, "X: a\rHost: other.test")),
        (400, b"SSH-2.0-client\r\n\r\n"),
        (403, head(f"{API}:8080")),
        (403, head(f"other.test/.{API}")),
        (403, b"GET / HTTP/1.0\r\n\r\n"),
        (405, head(line="CONNECT other.test:443")),
        (431, head(API, "X: " + "x" * 300_000)),
        (501, head(API, "Transfer-Encoding: gzip, chunked", line="POST /")),
    ):
        with dial(lab) as connection:
            assert ask(connection, request)[0] == status, request[:100]
    assert not lab.web.requests

    with dial(lab) as connection:
        post = head(API, "Content-Length: 2", line="POST /") + b"hi"
        connection.sendall(post + head(line="GET /chunks/0") + head() + head("other.test"))
        assert receive_until(connection, b" 403 ").count(b"HTTP/1.1 200 ") == 3


def test_g14_what_is_no_hello_with_an_allowed_name_is_refused(lab):
    def hello(name):
        outgoing = ssl.MemoryBIO()
        with pytest.raises(ssl.SSLWantReadError):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.wrap_bio(ssl.MemoryBIO(), outgoing, server_hostname=name).do_handshake()
        return outgoing.read()

    def first_answer(data):
        with lab.pod.connect(PUBLIC, 443) as connection:
            connection.sendall(data)
            return connection.recv(1)

    lab.push(only("*.example.test"))
    good, handshake, alert = hello(API), b"\x16", b"\x15"
    parts = [good[start : start + 40] for start in range(5, len(good), 40)]
    in_small_records = b"".join(good[:3] + len(part).to_bytes(2) + part for part in parts)
    assert first_answer(good) == first_answer(in_small_records) == handshake
    for label in (b"\xff\xfe\xfd", b"a\0b", b"a/b", b"a.."):
        assert first_answer(good.replace(b"api.example", label + b".example")) == alert
    assert first_answer(head()) == alert


@pytest.mark.parametrize("name", [None, "plain.example.test", API], ids=["http", "tunnel", "intercepted"])
def test_bodies_stream_whole_and_at_once(lab, name):
    lab.push(only("*.example.test"), headers=HEADERS)
    host = name or API
    for route in ("bytes", "chunks"):
        url = f"{'https' if name else 'http'}://{host}/{route}/8"
        assert run(lab, "curl", "-q", url, url).stdout == MEBIBYTE * 16
    with dial(lab, name) as connection:
        assert ask(connection, head(host, line="HEAD /")) == (200, "")
        body = "0123456789" * 200_000
        connection.sendall(head(host, f"Content-Length: {len(body)}", "Expect: 100-continue", line="PUT /"))
        assert receive_until(connection, b"\r\n\r\n").startswith(b"HTTP/1.1 100 ")
        assert echo(connection, body.encode())["body"] == body

        connection.sendall(head(host, "Transfer-Encoding: chunked", line="POST /duplex"))
        for word in (b"one", b"two"):
            connection.sendall(b"3\r\n" + word + b"\r\n")
            receive_until(connection, word.upper() + b"\r\n")
        connection.sendall(b"0\r\n\r\n")
        receive_until(connection, b"0\r\n\r\n")
        assert ask(connection, head(host, line="GET /unframed")) == (200, "to the end")
    with dial(lab, name) as connection, pytest.raises((OSError, http.client.IncompleteRead)):
        ask(connection, head(host, line="GET /cut"))
    with dial(lab, name) as connection:
        connection.sendall(
            head(host, "Connection: Upgrade", "Upgrade: websocket", line="GET /upgrade") + b"a"
        )
        assert receive_until(connection, b"\r\n\r\nA").startswith(b"HTTP/1.1 101 ")
        connection.sendall(b"frame")
        receive_until(connection, b"FRAME")
    with dial(lab, name) as connection:
        echo(connection, head(host))
        connection.sendall(head(host, line="GET /poll"))
    assert lab.web.proceed.acquire(timeout=SECONDS), "the server was not told that the client left"


def test_g14_tightening_ends_only_the_connections_that_no_longer_pass(lab):
    lab.push(only("*.example.test", "other.test"), headers=HEADERS)
    with contextlib.ExitStack() as opened:
        hosts = [(None, API), (API, API), ("a.example.test",) * 2, (None, "other.test"), ("other.test",) * 2]
        connections = [opened.enter_context(dial(lab, name)) for name, _ in hosts]
        peers = [echo(each, head(host))["peer"] for each, (_, host) in zip(connections, hosts, strict=True)]
        lab.push(only("other.test"), headers=HEADERS)
        assert all(map(is_ended, connections[:3]))
        assert [echo(each, head("other.test"))["peer"] for each in connections[3:]] == peers[3:]
        lab.push([deny(OTHER, source="policy")], only("other.test"))
        assert all(map(is_ended, connections[3:]))


@pytest.mark.parametrize("chain", [OPEN, only("*.example.test", "other.test")], ids=["open", "closed"])
def test_g14_curl_python_and_node_get_the_header_and_a_redirect_does_not(lab, chain):
    lab.push(chain, headers=HEADERS)
    url = f"https://{API}/redirect/other.test"
    python = f"import urllib.request as r; r.urlopen({url!r}).read()"
    node = f"fetch({url!r}).then(response => response.text())"
    for command in (("curl", "-qfL", url), (sys.executable, "-I", "-S", "-c", python), ("node", "-e", node)):
        lab.web.requests.clear()
        done = run(lab, *command)
        assert done.returncode == 0, done.stderr
        assert [(each["address"], values(each)) for each in lab.web.requests] == [
            (PUBLIC, [SECRET]),
            (OTHER, []),
        ]
    assert not denied(lab)


def test_g14_a_header_goes_only_to_the_verified_host_that_it_is_for(lab):
    wildcards = {"*.test": {"X-Key": "short"}, "*.example.test": {"X-Key": "long"}}
    broken = {"broken.example.test": {"X-Key": "s3cr3t\r\nX: y"}}
    lab.push(OPEN, headers=HEADERS | wildcards | broken)
    for name, key in ((API, []), ("a.b.example.test", ["long"]), ("example.test", ["short"])):
        with dial(lab, name, OTHER) as connection:
            request = echo(connection, head(name, "x_key: mine" if key else "AUTHORIZATION: mine"))
            assert (request["address"], values(request, "x-key")) == (PUBLIC, key)
            assert values(request) == ([] if key else [SECRET])
    assert "alt-svc" in curl(lab, "-i", f"http://{API}/").lower()
    assert "alt-svc" not in curl(lab, "-i", f"https://{API}/").lower()

    lab.web.requests.clear()
    for name, request, status, reason in (
        (API, head("other.test"), 403, "Host must name it"),
        (API, head(line="GET https://other.test/"), 400, "must be a path"),
        (API, head(line="TRACE /"), 405, "TRACE"),
        ("untrusted.test", None, 502, "is not trusted: unable to get local issuer"),
        ("misnamed.test", None, 502, "is not trusted: Hostname mismatch"),
        ("broken.example.test", None, 502, "'X-Key'"),
    ):
        with dial(lab, name) as connection:
            answer = ask(connection, request or head(name))
            assert answer[0] == status and reason in answer[1] and "s3cr3t" not in answer[1]
    assert not lab.web.requests

    # The server leaves this body unread. On the same connection, it would echo the next request's head.
    trap = head(API, "Content-Length: 60", line="POST /").decode()
    with dial(lab, API) as connection:
        request = head(API, f"Content-Length: {len(trap)}", line="POST /redirect/x") + trap.encode()
        assert ask(connection, request)[0] == 302
        assert echo(connection, head())["body"] == ""

    # A header allows nothing, and its wildcard is no way to have a name looked up.
    lab.push(only(addresses=[OTHER]), headers=wildcards)
    lab.dns.queries.clear()
    with pytest.raises(ConnectionRefusedError):
        dial(lab, "stolen.test")
    with dial(lab, "stolen.test", OTHER) as connection:
        assert values(echo(connection, head("stolen.test")), "x-key") == ["short"]
    assert "stolen.test" not in lab.dns.names()


def test_g14_a_changed_header_reaches_open_connections(lab):
    lab.push(only(API))
    with dial(lab, API) as tunnel:
        assert not values(echo(tunnel, head()))
        lab.push(only(API), headers=HEADERS)
        assert is_ended(tunnel)
    with dial(lab, API) as connection, dial(lab, API) as upgraded:
        upgraded.sendall(head(API, "Connection: Upgrade", "Upgrade: websocket", line="GET /upgrade"))
        receive_until(upgraded, b"\r\n\r\n")
        assert values(lab.web.requests[-1]) == [SECRET]
        first = echo(connection, head())

        lab.push(only(API), headers={API: {"authorization": "new é"}})
        second = echo(connection, head())
        assert (values(second), second["peer"]) == (["new é".encode().decode("latin-1")], first["peer"])
        upgraded.sendall(b"still")
        receive_until(upgraded, b"STILL")

        lab.push(only(API))
        assert not values(echo(connection, head(line="GET /last")))
        assert is_ended(upgraded)
        assert lab.web.proceed.acquire(timeout=SECONDS)
        assert echo(connection, head())["peer"] != first["peer"]


def test_the_first_header_ends_the_connections_that_went_past_the_proxy(lab):
    lab.push(OPEN)
    with dial(lab, API) as direct, dial(lab) as plain:
        assert not values(echo(direct, head()))
        lab.push(OPEN, headers=HEADERS)
        with pytest.raises(ConnectionResetError):
            ask(direct, head())
        assert not values(echo(plain, head()))
    with dial(lab, API) as connection:
        assert values(echo(connection, head())) == [SECRET]
    assert not denied(lab)


def test_headers_leave_other_protocols_on_port_443_alone(lab):
    address = "198.51.100.99"
    lab.push(OPEN, headers=HEADERS)
    assert json.loads(curl(lab, "-k", f"https://{OTHER}/"))["address"] == OTHER
    with lab.internet.listen(address, 443) as listener:
        for greeting in (b"", b"SSH-2.0-client\r\n"):
            with lab.pod.connect(address, 443) as client:
                client.sendall(greeting)
                with listener.accept()[0] as server:
                    server.sendall(b"SSH-2.0-server\r\n")
                    assert client.recv(100) == b"SSH-2.0-server\r\n"
                    client.shutdown(socket.SHUT_WR)
                    assert server.makefile("rb").read() == greeting


def test_the_authority_follows_its_first_seed_and_its_key_is_in_no_file(lab):
    lab.push(OPEN, headers=HEADERS)
    original = x509.load_pem_x509_certificates((lab.trust / pod.AUTHORITY_FILE).read_bytes())[0]
    files = {path.name: path for path in lab.trust.iterdir()}
    assert set(files) == {pod.AUTHORITY_FILE, pod.BUNDLE_FILE}
    assert all(
        b"PRIVATE" not in path.read_bytes() and path.stat().st_mode & 0o777 == 0o644
        for path in files.values()
    )
    assert files[pod.BUNDLE_FILE].read_bytes().count(b"BEGIN CERTIFICATE") > 20

    lab.push(OPEN, headers=HEADERS, authoritySeed="77" * 32)
    dial(lab, API).close()
    same, other = (x509.load_pem_x509_certificate(each.certificate()) for each in (STRANGER, AUTHORITY))
    assert same.public_key() == original.public_key() != other.public_key()

    lab.kill()
    lab.start()
    with dial(lab, API) as connection:
        leaf = x509.load_der_x509_certificate(connection.getpeercert(True))
    PolicyBuilder().store(Store([original])).build_server_verifier(x509.DNSName(API)).verify(leaf, [])
