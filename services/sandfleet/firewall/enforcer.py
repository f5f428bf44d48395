"""Puts a configuration in force."""

import asyncio

from sandfleet.egress import wire
from sandfleet.egress.encryption import PushKey
from sandfleet.firewall.context import Context
from sandfleet.firewall.denials import DenialLog
from sandfleet.firewall.kernel.packet_filter import PacketFilter
from sandfleet.firewall.policy import Policy
from sandfleet.firewall.proxy.trust import write_trust
from sandfleet.firewall.settings import Settings
from sandfleet.firewall.state import Resolvers, Saved, State

SEED_BYTES = 32
MAX_CHAINS = 256


class Enforcer:
    def __init__(
        self,
        settings: Settings,
        state: State,
        resolvers: Resolvers,
        packets: PacketFilter,
        denials: DenialLog,
    ) -> None:
        self._trust_directory = settings.trust_directory
        self._state = state
        self._packets = packets
        self.key = PushKey()
        self.status = wire.Status(podUid=settings.pod_uid, publicKey=self.key.public, revision=0, stamp={})
        self.is_configured = asyncio.Event()
        closed = wire.Configuration(
            boundary={"blocked": ["0.0.0.0/0"], "allowed": []},
            chains=[[{"action": "deny", "source": "boundary"}]],
            authoritySeed="",
        )
        self.context = Context(closed, Policy(closed), denials, *resolvers)

    def restore(self) -> None:
        if saved := self._state.load():
            policy = Policy(saved["configuration"])
            self._packets.enforce(policy)
            self._adopt(saved, policy)

    def take(self, push: wire.Push) -> bool:
        """False if the push is outdated. If it raises, the old configuration stays in force."""
        _check(push)
        if self._is_outdated(push):
            return False
        configuration = push["configuration"]
        policy = Policy(configuration)
        if self.is_configured.is_set():
            # Running programs have read the authority, so a rotation of keys must not change it.
            configuration["authoritySeed"] = self.context.configuration["authoritySeed"]
        else:
            write_trust(self._trust_directory, configuration["authoritySeed"])
        saved = Saved(configuration=configuration, stamp=push["stamp"], revision=self.status["revision"] + 1)
        with self._state.saving(saved):
            self._packets.enforce(policy)
        self._adopt(saved, policy)
        return True

    def _is_outdated(self, push: wire.Push) -> bool:
        if "replaces" in push:
            return push["replaces"] != self.status["revision"]
        stamp = push["stamp"]
        return any(key not in stamp or stamp[key] < version for key, version in self.status["stamp"].items())

    def _adopt(self, saved: Saved, policy: Policy) -> None:
        self.context.configuration, self.context.policy = saved["configuration"], policy
        self.status["revision"], self.status["stamp"] = saved["revision"], saved["stamp"]
        self.is_configured.set()
        for callback in self.context.on_change:
            callback()


def _check(push: wire.Push) -> None:
    """What a `Policy` does not look at."""
    configuration = push["configuration"]
    if not all(type(version) is int for version in push["stamp"].values()):
        raise ValueError("a stamp's versions are whole numbers")
    if len(bytes.fromhex(configuration["authoritySeed"])) != SEED_BYTES:
        raise ValueError(f"authoritySeed is {SEED_BYTES} bytes in hex")
    if len(configuration["chains"]) > MAX_CHAINS:
        raise ValueError(f"there may be {MAX_CHAINS} chains")
    for headers in configuration.get("headers", {}).values():
        if not all(isinstance(value, str) for value in headers.values()):
            raise ValueError("a header's value is text")
