"""What claimers and cluster-synchro make of the connector-servers' reports."""

from sandfleet.cluster_synchro.status import HEALTHY, RUNNING, Findings
from sandfleet.messages.internal import LinkReport, ReportedLink
from sandfleet.runtime.clusters.link_watch import SETTLING_ROUNDS, SILENT_ROUNDS, LinkWatch


def report(instance, **certificates):
    links = [ReportedLink(cluster=name, certificate=each) for name, each in certificates.items()]
    return LinkReport(instance=instance, links=links)


def test_links_add_up_over_servers_and_lapse_with_a_silent_one():
    watch, seen = LinkWatch(None), []
    watch.changed.connect(lambda: seen.append((watch.of("edge"), watch.is_settled)))

    watch.note(report("a", edge="old", other="theirs"))
    for _ in range(SILENT_ROUNDS):
        watch.note(report("b", edge="new"))
        watch.end_round()
    watch.note(report("b"))

    assert SETTLING_ROUNDS < SILENT_ROUNDS
    both = ["old", "new"]
    assert seen == [(["old"], False), (both, False), (both, True), (["new"], True), ([], True)]


def test_a_draining_link_keeps_its_certificate_in_use_but_serves_no_claim():
    watch, draining = LinkWatch(None), report("a", edge="old")
    watch.note(report("a", edge="old"))
    assert watch.working("edge") == 1
    draining.links[0].draining = True
    watch.note(draining)
    assert (watch.of("edge"), watch.working("edge")) == (["old"], 0)


def test_only_a_member_with_a_connector_needs_a_link_to_be_ready():
    def verdicts(**fields):
        found = Findings(running=RUNNING, healthy=HEALTHY, **fields)
        return found.linked and found.linked[:2], found.ready.holds

    assert verdicts() == (None, True)
    assert verdicts(links=["one"], working_links=1, are_links_known=False) == ((True, "Linked"), True)
    assert verdicts(links=[], are_links_known=False) == ((None, "WaitInit"), False)
    assert verdicts(links=[]) == verdicts(links=["draining"]) == ((False, "NoLink"), False)
