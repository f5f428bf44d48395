"""Which of an owner's uploads have expired, and which must go to make room for another. Pure."""

from collections.abc import Collection

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.snapshot_keeper.settings import SnapshotKeeperSettings
from sandfleet.snapshot_keeper.uploads.layout import Upload

# An unfinished or replaced upload that nobody has sent or read for this long is abandoned.
ABANDONED_SECONDS = 600
# A build that has found its upload present must still find it when its turn comes.
PROTECTED_SECONDS = 7200


def has_expired(upload: Upload, settings: SnapshotKeeperSettings, now: float) -> bool:
    kept = ABANDONED_SECONDS if upload.marked_at is None else settings.upload_retention_seconds
    return now - upload.used_at > kept


def to_evict(
    uploads: Collection[Upload], size_bytes: int, settings: SnapshotKeeperSettings, now: float
) -> list[Upload]:
    """What must go for a new upload to fit, least recently used first. Raises quota_exceeded."""
    most_bytes, most = settings.max_upload_bytes, settings.max_uploads
    if size_bytes > (largest := min(settings.largest_upload_bytes, most_bytes)):
        problem = f"the upload has {size_bytes} bytes, and the most that one may have is {largest}"
        raise SandfleetError(Code.QUOTA_EXCEEDED, problem, retryable=False)
    total = sum(each.size_bytes for each in uploads)
    excess_bytes, excess = total + size_bytes - most_bytes, len(uploads) + 1 - most
    evicted: list[Upload] = []
    if excess_bytes > 0 or excess > 0:
        for upload in sorted(uploads, key=lambda each: (each.marked_at is not None, each.used_at)):
            if has_expired(upload, settings, now) or now - upload.used_at > PROTECTED_SECONDS:
                evicted.append(upload)
                excess_bytes, excess = excess_bytes - upload.size_bytes, excess - 1
            if excess_bytes <= 0 and excess <= 0:
                break
        else:
            raise SandfleetError(
                Code.QUOTA_EXCEEDED,
                f"an owner may have {most} uploads of {most_bytes} bytes in all. This one has {len(uploads)} "
                f"of {total} bytes, and those used in the last {PROTECTED_SECONDS // 3600} hours leave no "
                f"room for {size_bytes} more",
            )
    return evicted
