"""What the API server itself refuses of a TrafficPolicy, so that the old rules stay in force."""

from sandfleet.kube import Json
from sandfleet.resources.installation.crd_rules import require

_NAMES_A_DOMAIN = "has(self.to) && self.to.exists(peer, has(peer.fqdn))"
_IS_WEB_PORT = "each.protocol == 'TCP' && has(each.port) && each.port in [80, 443] && !has(each.endPort)"


def add_traffic_policy_rules(crd: Json) -> None:
    spec = crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    fields = spec["properties"]
    require(fields["ingress"], "false", "Sandfleet has rules only for what leaves a sandbox")
    require(
        fields["selector"]["properties"]["matchExpressions"]["items"],
        "(self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)",
        "In and NotIn need values, and Exists and DoesNotExist take none",
    )
    rule = fields["egress"]["properties"]["rules"]["items"]
    require(rule["properties"]["from"], "size(self) == 0", "spec.selector says whom a rule is for")
    require(
        rule,
        f"self.action == 'allow' || !({_NAMES_A_DOMAIN})",
        "an fqdn cannot be rejected, since a sandbox could dial its address. "
        "Allow the names that are needed, and reject the rest",
    )
    require(
        rule,
        f"!({_NAMES_A_DOMAIN}) || !has(self.ports) || self.ports.all(each, {_IS_WEB_PORT})",
        "an fqdn matches only TCP ports 80 and 443. For other ports, give a cidr",
    )
    require(
        rule,
        "self.action == 'reject' || !has(self.to) || size(self.to) > 0",
        "an empty `to` would allow every destination. Leave it out if that is meant",
    )
    _add_peer_rules(rule["properties"]["to"]["items"])
    port = rule["properties"]["ports"]["items"]
    require(port, "self.protocol != 'ICMP' || !has(self.port)", "ICMP has no ports")
    require(
        port,
        "!has(self.endPort) || has(self.port) && self.port <= self.endPort",
        "endPort needs a port that is at most endPort",
    )


def _add_peer_rules(peer: Json) -> None:
    for name in ("service", "workload"):
        require(peer["properties"][name], "false", f"Sandfleet does not look up a {name}: give a cidr")
    require(
        peer,
        "[has(self.cidr), has(self.fqdn), has(self.service), has(self.workload)].exists_one(given, given)",
        "give either a cidr or an fqdn",
    )
    require(
        peer["properties"]["cidr"],
        "!self.matches('(^|[.])0[0-9]+[./]')",
        "programs disagree on what a leading zero means: take it out",
    )
