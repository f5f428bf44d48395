"""Runs in a sandbox. Makes each attempt in its arguments, and prints the outcomes as JSON.

    probe.py MARK 'tcp 203.0.113.10 7000' 'https api.example.com' ...

Whatever it sends holds MARK, by which a test finds it at the other end.
"""

import json
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException, HTTPResponse

# Far longer than an answer takes. An attempt that takes this long was dropped, and not refused.
SECONDS = 15
MARK = sys.argv[1]


def connect(host, port, kind):
    family, _, _, _, address = socket.getaddrinfo(host, port, type=kind)[0]
    connection = socket.socket(family, kind)
    connection.settimeout(SECONDS)
    connection.connect(address)
    return connection


def tcp(host, port, kind=socket.SOCK_STREAM):
    with connect(host, port, kind) as connection:
        connection.send(f"{MARK}\n".encode())
        return MARK.encode() in connection.recv(1000)


def udp(host, port):
    return tcp(host, port, socket.SOCK_DGRAM)


def get(connection, name):
    connection.sendall(f"GET /{MARK} HTTP/1.1\r\nHost: {name}\r\n\r\n".encode())
    response = HTTPResponse(connection)
    response.begin()
    if response.status != 200:
        raise HTTPException(response.status, response.read())
    return response.read().decode()


def http(name, address=None):
    """The address that answered. With `address`, it goes there, whatever the name stands for."""
    with connect(address or name, 80, socket.SOCK_STREAM) as connection:
        return get(connection, name)


def https(name, address=None):
    with connect(address or name, 443, socket.SOCK_STREAM) as connection:
        return get(ssl.create_default_context().wrap_socket(connection, server_hostname=name), name)


def resolve(name):
    return socket.getaddrinfo(name.replace("MARK", MARK), None)[0][4][0]


def dns(server, name, protocol="udp"):
    """Whether the name has an address. The query also carries MARK, in an EDNS option."""
    labels = b"".join(bytes([len(each)]) + each.encode() for each in name.replace("MARK", MARK).split("."))
    option = b"\xfd\xe9" + len(MARK).to_bytes(2) + MARK.encode()
    query = b"id\1\0\0\1\0\0\0\0\0\1" + labels + b"\0\0\1\0\1"
    query += b"\0\0\x29\4\0\0\0\0\0" + len(option).to_bytes(2) + option
    is_stream = protocol == "tcp"
    with connect(server, 53, socket.SOCK_STREAM if is_stream else socket.SOCK_DGRAM) as connection:
        connection.send(len(query).to_bytes(2) + query if is_stream else query)
        answer = connection.makefile("rb").read(14)[2:] if is_stream else connection.recv(2000)
        return any(answer[6:8])


def outcome(attempt):
    kind, *arguments = attempt.split()
    began = time.monotonic()
    try:
        found = {each.__name__: each for each in (tcp, udp, http, https, resolve, dns)}[kind](*arguments)
    except ssl.SSLCertVerificationError as error:
        return str(error)
    except (OSError, HTTPException) as error:
        print(f"{attempt}: {error!r}", file=sys.stderr)
        found = False
    # The C library waits 5 s for a name server.
    return found if found or time.monotonic() - began < 5 else "no answer"


with ThreadPoolExecutor(4) as threads:
    print(json.dumps(dict(zip(sys.argv[2:], threads.map(outcome, sys.argv[2:]), strict=True))))
