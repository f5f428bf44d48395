"""`dial.py TARGET...`, in a sandbox, prints the targets that answer. It fails if one is not refused at once.

A target is `http://HOST[:PORT]`, `https://HOST`, `udp://HOST:PORT` or `dns://NAME`.
"""

import socket
import sys

SECONDS = 20


def answers(scheme, host, port):
    family, _, _, _, address = socket.getaddrinfo(host, port or (443 if scheme == "https" else 80))[0]
    if scheme == "dns":
        return True
    with socket.socket(family, socket.SOCK_DGRAM if scheme == "udp" else socket.SOCK_STREAM) as connection:
        connection.settimeout(SECONDS)
        connection.connect(address)
        if scheme == "https":
            import ssl

            connection = ssl.create_default_context().wrap_socket(connection, server_hostname=host)
        name = f"[{host}]" if ":" in host else host
        connection.send(f"GET / HTTP/1.1\r\nHost: {name}\r\nConnection: close\r\n\r\n".encode())
        return connection.recv(100).startswith(b"GET" if scheme == "udp" else b"HTTP/1.1 200")


for target in sys.argv[1:]:
    scheme, _, place = target.partition("://")
    host, port = (place, None) if place.endswith("]") or ":" not in place else place.rsplit(":", 1)
    try:
        if answers(scheme, host.strip("[]"), port):
            print(target)
    except TimeoutError:
        sys.exit(f"{target} neither answered nor was refused")
    except OSError:
        pass
