"""What the proxy and the name server are given."""

from collections.abc import Callable
from dataclasses import dataclass, field

from sandfleet.egress.wire import Configuration
from sandfleet.firewall.denials import DenialLog
from sandfleet.firewall.policy import Policy


@dataclass(eq=False)
class Context:
    """A push replaces `configuration` and `policy`, so read them at each use."""

    configuration: Configuration
    policy: Policy
    denials: DenialLog
    resolvers: tuple[str, ...]  # The addresses in the Pod's resolv.conf.
    search_domains: tuple[str, ...]
    # Each is called once a push is in force, before it is answered.
    on_change: list[Callable[[], None]] = field(default_factory=list)
