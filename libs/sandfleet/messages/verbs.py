"""Each verb's request and reply."""

from sandfleet.messages import replies, requests, snapshots, subjects

Bodies = tuple[type[requests.Request], type[replies.Reply]]

# On sandfleet.api.<verb>.<owner>.
VERBS: dict[str, Bodies] = {
    "claim": (requests.ClaimRequest, replies.ClaimResult),
    "get": (requests.GetRequest, replies.GetReply),
    "list": (requests.ListRequest, replies.ListReply),
    "release": (requests.ReleaseRequest, replies.ReleaseReply),
    "pools": (requests.PoolsRequest, replies.PoolsReply),
    "extend": (requests.ExtendRequest, replies.GetReply),
    "retain": (requests.RetainRequest, replies.GetReply),
    "pause": (requests.PauseRequest, replies.GetReply),
    "resume": (requests.ResumeRequest, replies.GetReply),
    "update": (requests.UpdateRequest, replies.GetReply),
    "snapshot": (snapshots.SnapshotRequest, snapshots.SnapshotReply),
    "snapshots": (snapshots.SnapshotsRequest, snapshots.SnapshotsReply),
    "delete-snapshot": (snapshots.DeleteSnapshotRequest, snapshots.SnapshotReply),
    "fork": (snapshots.ForkRequest, snapshots.ForkReply),
    "explain": (requests.ExplainRequest, replies.Explanation),
    "history": (requests.HistoryRequest, replies.HistoryReply),
}
# On sandfleet.<verb>, outside sandfleet.api so that no owner's rights cover them.
ADMIN_VERBS: dict[str, Bodies] = {
    "admin.list": (requests.AdminListRequest, replies.ListReply),
    "admin.release": (requests.AdminReleaseRequest, replies.ReleaseReply),
}


def subject_of(verb: str, owner: str) -> str:
    return f"sandfleet.{verb}" if verb in ADMIN_VERBS else f"{subjects.API}.{verb}.{owner}"
