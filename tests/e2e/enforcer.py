"""Enforces the cluster's NetworkPolicies with nftables, since the node's bridge plugin does not.

Like kube-router, it learns a Pod's address from the API server, and so confines a new Pod a moment late.
The node may always reach its Pods. Named ports are not supported.
"""

import asyncio
import ipaddress
import os
import sys

from sandfleet.kube import Kube, KubeError
from sandfleet.kube.resource import FINAL_PHASES, NAMESPACES, NETWORK_POLICIES, PODS
from sandfleet.messages.labels import Selector
from tests.e2e.shell import run

TABLE = "inet network_policies"
FAMILIES = {4: "ip", 6: "ip6"}
# For each direction: the field of a rule's peers, and the addresses of the selected Pod and of its peer.
DIRECTIONS = {"egress": ("to", "saddr", "daddr"), "ingress": ("from", "daddr", "saddr")}


class Rules:
    def __init__(self, policies, pods, namespaces):
        self._policies = policies
        self._pods = [
            pod
            for pod in pods
            if pod["status"].get("phase") not in FINAL_PHASES and not pod["spec"].get("hostNetwork")
        ]
        self._namespaces = namespaces

    def script(self):
        """It replaces the table in one transaction. The hooks come after kube-proxy's translation."""
        always = (
            "ct state established,related accept; "
            "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept"
        )
        chains = {direction: "\n".join(self._chain(direction)) for direction in DIRECTIONS}
        return f"""
            table {TABLE}
            delete table {TABLE}
            table {TABLE} {{
                chain leaving {{\n{chains["egress"]}\n}}
                chain arriving {{\n{chains["ingress"]}\n}}
                chain onwards {{
                    type filter hook forward priority -1; {always}; jump leaving; jump arriving
                }}
                chain to_node {{ type filter hook input priority -1; {always}; jump leaving; }}
            }}
        """

    def _chain(self, direction):
        peers_field, own, other = DIRECTIONS[direction]
        for version, family in FAMILIES.items():
            isolated = []
            for policy in self._policies:
                namespace, spec = policy["metadata"]["namespace"], policy["spec"]
                selected = self._addresses([namespace], spec.get("podSelector", {}), version)
                if not selected or direction.title() not in spec["policyTypes"]:
                    continue
                isolated += selected
                for rule in spec.get(direction, ()):
                    for peer in self._peers(namespace, rule.get(peers_field), version, f"{family} {other}"):
                        for port in map(_port, rule["ports"]) if rule.get("ports") else [""]:
                            yield f"{family} {own} {_set(selected)} {peer} {port} return"
            if isolated:
                yield f"{family} {own} {_set(isolated)} drop"

    def _peers(self, namespace, peers, version, field):
        if not peers:
            yield ""
        for peer in peers or ():
            if block := peer.get("ipBlock"):
                if ipaddress.ip_network(block["cidr"]).version == version:
                    without = f" {field} != {_set(block['except'])}" if block.get("except") else ""
                    yield f"{field} {block['cidr']}{without}"
                continue
            chosen = [namespace]
            if "namespaceSelector" in peer:
                chosen = [
                    each["metadata"]["name"]
                    for each in _matching(self._namespaces, peer["namespaceSelector"])
                ]
            if addresses := self._addresses(chosen, peer.get("podSelector", {}), version):
                yield f"{field} {_set(addresses)}"

    def _addresses(self, namespaces, selector, version):
        pods = [pod for pod in _matching(self._pods, selector) if pod["metadata"]["namespace"] in namespaces]
        found = [each["ip"] for pod in pods for each in pod["status"].get("podIPs", ())]
        return [each for each in found if ipaddress.ip_address(each).version == version]


def _matching(objects, selector):
    terms = Selector.of(selector).terms
    return [
        each for each in objects if all(term.matches(each["metadata"].get("labels", {})) for term in terms)
    ]


def _set(ranges):
    return f"{{ {', '.join(map(str, ipaddress.collapse_addresses(map(ipaddress.ip_network, ranges))))} }}"


def _port(port):
    protocol = port["protocol"].lower()
    if "port" not in port:
        return f"meta l4proto {protocol}"
    return f"{protocol} dport {int(port['port'])}" + (f"-{port['endPort']}" if "endPort" in port else "")


async def follow(kube, resource, known, changed):
    while True:
        try:
            listed = await kube.call("GET", resource.path(""))
            known[resource] = objects = {each["metadata"]["uid"]: each for each in listed["items"]}
            changed.set()
            async for events in kube.watch(resource, listed["metadata"]["resourceVersion"], seconds=300):
                for event in events:
                    if event["type"] == "DELETED":
                        objects.pop(event["object"]["metadata"]["uid"], None)
                    elif event["type"] != "BOOKMARK":
                        objects[event["object"]["metadata"]["uid"]] = event["object"]
                changed.set()
        except KubeError as error:
            print(error, file=sys.stderr)
            await asyncio.sleep(1)


async def main():
    resources, known, changed, applied = (NETWORK_POLICIES, PODS, NAMESPACES), {}, asyncio.Event(), None
    async with await Kube.connect() as kube, asyncio.TaskGroup() as tasks:
        for resource in resources:
            tasks.create_task(follow(kube, resource, known, changed))
        while await changed.wait():
            changed.clear()
            if len(known) == len(resources):
                script = Rules(*(list(known[each].values()) for each in resources)).script()
                if script != applied:
                    run("nft", "--file", "-", input=(applied := script))


if __name__ == "__main__":
    if not os.environ.get("SANDFLEET_E2E_ISOLATED"):
        sys.exit("This would change the host's firewall. Run `make e2e`.")
    asyncio.run(main())
