"""A name server and a web server for the internet of `firewall_lab`. Both keep what they were asked."""

import contextlib
import json
import socket
import socketserver
import ssl
import threading
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler

import dns.message
import dns.rcode
import dns.rrset

from sandfleet.firewall.proxy.authority import Authority
from tests.support.firewall_lab import OTHER, PRIVATE, PUBLIC, PUBLIC_6, RESOLVER, SEED, TCP, UDP

# The stranger is the firewall's own authority. A whole pool shares that, so the proxy must not trust it.
AUTHORITY, STRANGER = Authority("01" * 32), Authority(SEED)
# Any other name under .test is at PUBLIC.
RECORDS = {
    "other.test.": {"A": [OTHER]},
    "private.example.test.": {"A": [PRIVATE]},
    "loopback.example.test.": {"A": ["127.0.0.1"]},
    "mapped.example.test.": {"AAAA": [f"::ffff:{PRIVATE}"]},
    "mixed.example.test.": {"A": [PRIVATE, PUBLIC]},
    "six.example.test.": {"AAAA": [PUBLIC_6]},
    "alias.example.test.": {"CNAME": ["cdn.other.test."]},
    "large.example.test.": {"A": [f"203.0.113.{number}" for number in range(1, 60)]},
    "text.example.test.": {"TXT": ["hello"]},
}
MEBIBYTE = bytes(range(256)) * 4096


@contextlib.contextmanager
def serving(listener, handle):
    """`handle` gets each request of socketserver's, and its sender."""
    kind = socketserver.ThreadingTCPServer if listener.type == TCP else socketserver.ThreadingUDPServer
    server = kind(("", 0), lambda request, sender, _: handle(request, sender), bind_and_activate=False)
    server.socket.close()
    server.socket, server.daemon_threads = listener, True
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    with server:
        try:
            yield
        finally:
            server.shutdown()


class NameServer:
    def __init__(self):
        self.queries = []  # The address that was asked, and the query's bytes.

    @contextlib.contextmanager
    def serving(self, lab, address=RESOLVER):
        def over_udp(request, sender):
            request[1].sendto(self._answer(address, request[0], 512), sender)

        def over_tcp(connection, _):
            size = int.from_bytes(connection.recv(2))
            answer = self._answer(address, connection.recv(size), 65535)
            connection.sendall(len(answer).to_bytes(2) + answer)

        with (
            serving(lab.internet.listen(address, 53, UDP), over_udp),
            serving(lab.internet.listen(address, 53, TCP), over_tcp),
        ):
            yield

    def names(self):
        return {dns.message.from_wire(wire).question[0].name.to_text(True) for _, wire in self.queries}

    def _answer(self, address, wire, size):
        self.queries.append((address, wire))
        query = dns.message.from_wire(wire)
        response, question = dns.message.make_response(query, recursion_available=True), query.question[0]
        name, kind = question.name.to_text().lower(), question.rdtype.name
        if alias := RECORDS.get(name, {}).get("CNAME"):
            response.answer.append(dns.rrset.from_text_list(name, 0, "IN", "CNAME", alias))
            name = alias[0]
        if not name.endswith(".test.") or name.startswith("missing."):
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif values := RECORDS.get(name, {"A": [PUBLIC]}).get(kind):
            seconds = 30 if name.startswith("cached.") else 0
            response.answer.append(dns.rrset.from_text_list(name, seconds, "IN", kind, values))
        return response.to_wire(max_size=size, prefer_truncation=True)


class WebServer:
    """On ports 80 and 443. It has a certificate for any name."""

    def __init__(self, directory):
        self.requests = []
        self.proceed = threading.Semaphore(0)
        self._directory, self._lock, self._contexts = directory, threading.Lock(), {}
        self._tls = self._context("unnamed.test")
        self._tls.sni_callback = self._choose_certificate

    @contextlib.contextmanager
    def serving(self, lab):
        with contextlib.ExitStack() as servers:
            for address in (PUBLIC, PUBLIC_6, OTHER, PRIVATE):
                servers.enter_context(serving(lab.internet.listen(address, 80), self._http))
                servers.enter_context(serving(lab.internet.listen(address, 443), self._https))
            yield

    def _context(self, name):
        with self._lock:
            if name not in self._contexts:
                issuer = STRANGER if name.startswith("untrusted.") else AUTHORITY
                path = self._directory / "server.pem"
                path.write_bytes(issuer.issue(name.replace("misnamed.", "x."), datetime.now(UTC).date()))
                self._contexts[name] = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                self._contexts[name].load_cert_chain(path)
            return self._contexts[name]

    def _choose_certificate(self, connection, name, _):
        connection.context = self._context((name or "unnamed.test").lower())

    def _http(self, connection, sender):
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            Handler(connection, sender, self)

    def _https(self, connection, sender):
        with contextlib.suppress(OSError), self._tls.wrap_socket(connection, server_side=True) as tls:
            self._http(tls, sender)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def do_GET(self):
        _, route, *rest = self.path.split("/", 2)
        self.seen = {
            "address": self.connection.getsockname()[0],
            "peer": self.client_address[1],
            "path": self.path,
            "headers": [[name.lower(), value] for name, value in self.headers.items()],
        }
        self.server.requests.append(self.seen)
        getattr(self, f"serve_{route}", self.serve_echo)(*rest)

    do_POST = do_PUT = do_HEAD = do_TRACE = do_GET

    def begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()

    def send_chunk(self, data):
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def receive_chunks(self):
        while size := int(self.rfile.readline(), 16):
            yield self.rfile.read(size + 2)[:-2]
        self.rfile.readline()

    def serve_echo(self, *_):
        length = int(self.headers.get("Content-Length", 0))
        body = (
            b"".join(self.receive_chunks()) if self.headers["Transfer-Encoding"] else self.rfile.read(length)
        )
        answer = json.dumps({**self.seen, "body": body.decode()}).encode()
        self.begin(200, Content_Length=len(answer), Alt_Svc='h3=":443"')
        if self.command != "HEAD":
            self.wfile.write(answer)

    def serve_redirect(self, host):
        """It leaves a body unread, as many servers do."""
        self.begin(302, Location=f"https://{host}/", Content_Length=0)

    def serve_bytes(self, mebibytes):
        self.begin(200, Content_Length=int(mebibytes) * 2**20)
        for _ in range(int(mebibytes)):
            self.wfile.write(MEBIBYTE)

    def serve_chunks(self, mebibytes):
        self.begin(200, Transfer_Encoding="chunked")
        for _ in range(int(mebibytes)):
            self.send_chunk(MEBIBYTE)
        self.send_chunk(b"")

    def serve_unframed(self):
        self.begin(200, Connection="close")
        self.wfile.write(b"to the end")

    def serve_cut(self):
        self.begin(200, Content_Length=100)
        self.wfile.write(b"too little")
        self.close_connection = True

    def serve_last(self):
        """It closes without having said so."""
        self.serve_echo()
        self.connection.shutdown(socket.SHUT_WR)
        self.close_connection = True
        self.server.proceed.release()

    def serve_duplex(self):
        """It answers each chunk as it comes."""
        self.begin(200, Transfer_Encoding="chunked", Content_Type="text/event-stream")
        for chunk in self.receive_chunks():
            self.send_chunk(chunk.upper())
        self.send_chunk(b"")

    def serve_poll(self):
        """It never answers, and notices when the client leaves."""
        with contextlib.suppress(OSError):
            self.rfile.read(1)
        self.server.proceed.release()

    def serve_upgrade(self):
        if not (protocol := self.headers["Upgrade"]):
            return self.serve_echo()
        self.begin(101, Connection="Upgrade", Upgrade=protocol)
        self.close_connection = True
        while data := self.rfile.read1():
            self.wfile.write(data.upper())
        return None
