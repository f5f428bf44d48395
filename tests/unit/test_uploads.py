"""An owner's uploads in a folder store, on a clock that the test moves."""

import os
import time

import pytest

from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.uploads import PART_BYTES, UploadPartRequest
from sandfleet.snapshot_keeper import contents, sweeper
from sandfleet.snapshot_keeper.settings import SnapshotKeeperSettings
from sandfleet.snapshot_keeper.store import open_store
from sandfleet.snapshot_keeper.uploads.layout import group_of, owner_of
from sandfleet.snapshot_keeper.uploads.owner_uploads import OwnerUploads

HUB = contents.hub_mark("ours")
A, B, C, D = (letter * 64 for letter in "abcd")
HOUR, DAY = 3600, 86400


class Rig:
    def __init__(self, folder, **limits):
        self.store, self.folder = open_store(str(folder)), folder / group_of("o", HUB)
        self.settings, self.now = SnapshotKeeperSettings.model_construct(**limits), time.time()

    async def lead(self):
        uploads = OwnerUploads(self.store, self.folder.name, self.settings, lambda: self.now)
        self.uploads = await uploads.loaded()
        return self

    async def send(self, files_hash, data, upload_id="u", number=0):
        content = data[number * PART_BYTES :][:PART_BYTES]
        fields = {"hash": files_hash, "id": upload_id, "sizeBytes": len(data), "number": number}
        return await self.uploads.write(UploadPartRequest.carrying(content, **fields))

    def stored(self):
        return sorted({each.name[0] + each.name.split(".")[1] for each in self.folder.glob("*")})


async def refusal(call):
    with pytest.raises(SandfleetError) as raised:
        await call
    return raised.value.code, raised.value.retryable


async def test_an_upload_is_present_only_with_every_part_also_under_a_new_leader(tmp_path):
    rig, data = await Rig(tmp_path).lead(), os.urandom(2 * PART_BYTES + 1)
    assert [await rig.send(A, data, number=n) for n in (2, 0, 2)] == [False] * 3
    assert await rig.uploads.find(A) is None and await (await rig.lead()).uploads.find(A) is None
    assert await refusal(rig.send(A, data + b"!")) == ("conflict", False)
    assert await rig.send(A, data, number=1) and await rig.send(A, data, number=0)

    assert (await (await rig.lead()).uploads.find(A)).size_bytes == len(data)
    assert b"".join([await rig.uploads.read(A, "u", n) for n in range(3)]) == data
    next(rig.folder.glob("*.1")).unlink()
    assert await (await rig.lead()).uploads.find(A) is None


async def test_a_replaced_upload_stays_only_for_its_reader_and_a_damaged_one_goes(tmp_path):
    rig = await Rig(tmp_path).lead()
    await rig.send(A, b"unread", "1")
    await rig.send(A, b"read", "2")
    await rig.uploads.read(A, "2", 0)
    await rig.send(A, b"newest", "3")
    assert rig.stored() == ["a2", "a3"]
    assert (await (await rig.lead()).uploads.find(A)).id == "3"
    assert await rig.uploads.read(A, "2", 0) == b"read"

    part = next(rig.folder.glob("*.3.6.0"))
    part.write_bytes(part.read_bytes().replace(b"newest", b"nawest"))
    assert await refusal(rig.uploads.read(A, "3", 0)) == ("data_loss", False)
    assert (await rig.uploads.find(A), rig.stored()) == (None, ["a2"])


@pytest.mark.parametrize("limit", [{"max_upload_bytes": 30}, {"max_uploads": 3}])
async def test_the_least_recently_used_make_room_but_never_one_that_a_build_may_need(tmp_path, limit):
    rig = await Rig(tmp_path, largest_upload_bytes=10, **limit).lead()
    assert await refusal(rig.send(A, bytes(11))) == ("quota_exceeded", False)
    for files_hash in (A, B, C):
        rig.now += 1
        await rig.send(files_hash, bytes(10))
    assert await refusal(rig.send(D, bytes(10))) == ("quota_exceeded", True)
    rig.now += 3 * HOUR
    await rig.uploads.find(A)
    await rig.send(D, bytes(10))
    assert rig.stored() == ["au", "cu", "du"]


async def test_unfinished_and_unused_uploads_expire_and_the_sweeper_takes_none(tmp_path):
    rig = await Rig(tmp_path).lead()
    await rig.send(A, b"used")
    await rig.send(B, b"unused")
    await rig.send(C, bytes(PART_BYTES + 1))
    await sweeper.sweep(rig.store, HUB, list, rig.now + 100 * DAY)
    for seconds, left in ((60, ["au", "bu", "cu"]), (HOUR, ["au", "bu"]), (7 * DAY - 60, ["au"])):
        rig.now += seconds
        await rig.uploads.expire()
        assert rig.stored() == left
        await rig.uploads.find(A)
    rig.now += 8 * DAY
    await rig.uploads.expire()
    assert not rig.folder.exists()
    assert (owner_of(rig.folder.name, HUB), owner_of(rig.folder.name, "0" * 12)) == ("o", None)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hash": "../" + A[3:]}, "hexadecimal"),
        ({"hash": A + "\n"}, "hexadecimal"),
        ({"id": "a/b"}, "id: "),
        ({"number": 1}, "only the parts 0 to 0"),
        ({"data": "é"}, "not base64"),
        ({"sizeBytes": 2}, "must have 2 bytes"),
    ],
)
def test_a_bad_part_is_refused_by_name(change, cause):
    with pytest.raises(SandfleetError, match=cause):
        UploadPartRequest.check({"hash": A, "id": "u", "sizeBytes": 1, "number": 0, "data": "AA=="} | change)
