"""Gives each pod an address of its own."""

from collections import OrderedDict
from ipaddress import IPv4Network


class PodIps:
    def __init__(self, network: IPv4Network) -> None:
        # Longest unused first, so that a stale route seldom leads to another pod.
        self._free = OrderedDict.fromkeys(str(address) for address in network.hosts())
        self._by_uid: dict[str, str] = {}

    def adopt(self, uid: str, ip: str | None) -> None:
        """Keep the address that a pod was given before the node restarted."""
        if uid not in self._by_uid and ip is not None and ip in self._free:
            del self._free[ip]
            self._by_uid[uid] = ip

    def assign(self, uid: str) -> str | None:
        """The pod's address, or None if the network is full."""
        if uid not in self._by_uid and self._free:
            self._by_uid[uid], _ = self._free.popitem(last=False)
        return self._by_uid.get(uid)

    def release(self, uid: str) -> None:
        if ip := self._by_uid.pop(uid, None):
            self._free[ip] = None
