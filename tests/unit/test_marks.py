import pytest

from sandfleet.pod_keeper.marks import NO_EVICTION, Marks, missing_marks
from sandfleet.resources.sandboxes.nodes import Node
from tests.support.objects import sandbox

CLAIMED = "agents.kruise.io/sandbox-claimed"
HELD = {CLAIMED: "true", "sandfleet.io/owner": "alice", "sandfleet.io/claim": "job"}
EVICTABLE = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "true", "karpenter.sh/do-not-disrupt": "false"}
NOTHING = {"labels": {}, "annotations": {}}


def test_a_template_may_let_autoscalers_move_its_pods_until_they_are_claimed():
    present = Marks.read({"labels": {CLAIMED: "false"}, "annotations": EVICTABLE})
    assert missing_marks(sandbox("a"), present) == NOTHING
    assert missing_marks(sandbox("a", labels=HELD), present) == {"labels": HELD, "annotations": NO_EVICTION}


@pytest.mark.parametrize("seen", [sandbox("a", labels=HELD), sandbox("a")], ids=["current", "outdated"])
def test_a_claimed_pods_marks_are_written_once_and_never_taken_back(seen):
    assert missing_marks(seen, Marks.read({"labels": HELD, "annotations": NO_EVICTION})) == NOTHING


@pytest.mark.parametrize(
    ("taint", "is_leaving"),
    [
        ("ToBeDeletedByClusterAutoscaler", True),
        ("karpenter.sh/disrupted", True),
        ("DeletionCandidateOfClusterAutoscaler", False),
        ("dedicated", False),
    ],
)
def test_only_a_taint_that_announces_evictions_makes_stock_leave_a_node(taint, is_leaving):
    meta = {"name": "n", "uid": "n", "resourceVersion": "1"}
    assert (
        bool(Node.read("hub", {"metadata": meta, "spec": {"taints": [{"key": taint}]}}).leaving) == is_leaving
    )
