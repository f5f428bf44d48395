"""Each verb's request and reply."""

from sandfleet.messages import (
    announcements,
    event_queries,
    network_verbs,
    replies,
    reports,
    requests,
    snapshots,
    subjects,
    templates,
    uploads,
)
from sandfleet.messages.activity import ACTIVITY_VERBS
from sandfleet.messages.secrets import SECRET_VERBS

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
    "update-network": (network_verbs.UpdateNetworkRequest, replies.GetReply),
    "denials": (network_verbs.DenialsRequest, network_verbs.DenialsReply),
    "snapshot": (snapshots.SnapshotRequest, snapshots.SnapshotReply),
    "snapshots": (snapshots.SnapshotsRequest, snapshots.SnapshotsReply),
    "delete-snapshot": (snapshots.DeleteSnapshotRequest, snapshots.SnapshotReply),
    "fork": (snapshots.ForkRequest, snapshots.ForkReply),
    "explain": (requests.ExplainRequest, replies.Explanation),
    "history": (requests.HistoryRequest, replies.HistoryReply),
    "events": (event_queries.EventsRequest, event_queries.EventsReply),
    "report": (reports.ReportRequest, reports.ReportReply),
    "batches": (reports.BatchesRequest, reports.BatchesReply),
    "batch-begun": (reports.BatchBegunRequest, replies.Reply),
    "batch-stopped": (reports.BatchStoppedRequest, replies.Reply),
    "expect": (announcements.ExpectRequest, announcements.AnnouncementReply),
    "announcement": (announcements.AnnouncementRequest, announcements.AnnouncementReply),
    "announcements": (announcements.AnnouncementsRequest, announcements.AnnouncementsReply),
    "cancel-announcement": (announcements.AnnouncementRequest, announcements.AnnouncementReply),
}
# On sandfleet.<verb>, outside sandfleet.api so that no owner's rights cover them.
ADMIN_VERBS: dict[str, Bodies] = {
    "admin.get": (requests.AdminGetRequest, replies.GetReply),
    "admin.list": (requests.AdminListRequest, replies.ListReply),
    "admin.events": (event_queries.AdminEventsRequest, event_queries.EventsReply),
    "admin.report": (reports.AdminReportRequest, reports.ReportReply),
    "admin.batches": (reports.AdminBatchesRequest, reports.BatchesReply),
    "admin.release": (requests.AdminReleaseRequest, replies.ReleaseReply),
}
UPLOAD_VERBS: dict[str, Bodies] = {
    "upload-status": (uploads.UploadStatusRequest, uploads.UploadStatusReply),
    "upload-part": (uploads.UploadPartRequest, uploads.UploadPartReply),
}
VERBS_BY_SERVICE = {
    "claimer": VERBS | SECRET_VERBS | ACTIVITY_VERBS | ADMIN_VERBS,
    "snapshot-keeper": UPLOAD_VERBS,
    "template-builder": templates.TEMPLATE_VERBS | templates.ADMIN_TEMPLATE_VERBS,
}
ALL_VERBS = {verb: bodies for verbs in VERBS_BY_SERVICE.values() for verb, bodies in verbs.items()}
MAX_REPLY_SUBJECT_CHARS = 1024


def service_of(verb: str) -> str:
    return next(service for service, verbs in VERBS_BY_SERVICE.items() if verb in verbs)


def may_reply_to(subject: str) -> bool:
    """A caller picks its reply subject, and must not have a service publish into our own streams."""
    return not subject.startswith(("sandfleet.", "$")) and len(subject) <= MAX_REPLY_SUBJECT_CHARS


def is_for_admin(verb: str) -> bool:
    return verb.startswith("admin.")


def subject_of(verb: str, owner: str) -> str:
    return f"sandfleet.{verb}" if is_for_admin(verb) else f"{subjects.API}.{verb}.{owner}"
