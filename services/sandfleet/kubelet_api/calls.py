"""A call to a kubelet, and the same call as an API server takes it. Pure."""

from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import parse_qsl, urlencode

from sandfleet.kube.refusals import Refusal
from sandfleet.kube.resource import PODS
from sandfleet.messages.labels import is_dns_label, is_subdomain, quoted

LOG = "log"


class _Route(NamedTuple):
    subresource: str
    methods: tuple[str, ...]
    options: dict[str, str]
    """The API server's name for each of the kubelet's. Any other is left out."""
    has_container: bool = True


_LOG_OPTIONS = ("follow", "previous", "timestamps", "sinceSeconds", "sinceTime", "tailLines", "limitBytes")
_STREAMS = {"input": "stdin", "output": "stdout", "error": "stderr", "tty": "tty"}
_ROUTES = {
    "containerLogs": _Route(LOG, ("GET",), {name: name for name in (*_LOG_OPTIONS, "stream")}),
    "exec": _Route("exec", ("GET", "POST"), _STREAMS | {"command": "command"}),
    "attach": _Route("attach", ("GET", "POST"), _STREAMS),
    "portForward": _Route("portforward", ("GET", "POST"), {"port": "ports"}, has_container=False),
}


@dataclass(frozen=True)
class Call:
    """A request for one stream of a Pod of the hub."""

    subresource: str
    namespace: str
    pod: str
    container: str | None
    options: list[tuple[str, str]]

    def target_in(self, remote_namespace: str) -> str:
        """The path and query for the Pod's copy."""
        options = [("container", self.container), *self.options] if self.container else self.options
        query = urlencode(options, errors="surrogateescape")
        return PODS.path(remote_namespace, self.pod, self.subresource) + (query and f"?{query}")


def read_call(method: str, raw_path: str, raw_query: str) -> Call:
    first, *names = raw_path.removeprefix("/").split("/")
    route = _ROUTES.get(first)
    if not route or len(names) != 2 + route.has_container:
        raise Refusal(404, "a virtual Node serves only logs, exec, attach and port-forward")
    if method not in route.methods:
        raise Refusal(405, f"/{first} takes {' or '.join(route.methods)}")
    # No valid name needs escaping, so none is unescaped.
    for name, is_valid in zip(names, (is_dns_label, is_subdomain, is_dns_label), strict=False):
        if not is_valid(name):
            raise Refusal(400, f"{quoted(name)} is not a valid name")
    given = parse_qsl(raw_query, keep_blank_values=True, errors="surrogateescape")
    options = [(route.options[name], value) for name, value in given if name in route.options]
    return Call(route.subresource, names[0], names[1], names[2] if route.has_container else None, options)
