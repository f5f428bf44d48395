"""How the client and the command follow a long save, given the claimer's replies."""

import asyncio

import pytest
from typer.testing import CliRunner

from sandfleet.cli.main import app
from sandfleet.client import AsyncClient
from sandfleet.client.link import Link
from sandfleet.messages.snapshots import SnapshotInfo, SnapshotReply


def reply(state, size_bytes):
    fields = {"id": "snap-1", "namespace": "default", "created_at": "2026-01-01T00:00:00Z"}
    return SnapshotReply(snapshot=SnapshotInfo(**fields, state=state, size_bytes=size_bytes))


def test_the_command_shows_progress_and_repeats_one_request(monkeypatch):
    replies, ids = [reply("saving", 5_000_000), reply("ready", 9_000_000)], set()

    async def ask(_, verb, request, reply_type):
        ids.add(request.id)
        return replies.pop(0)

    monkeypatch.setattr(Link, "ask", ask)
    done = CliRunner().invoke(app, ["snapshot", "box"])
    assert (done.stderr, "9.0 MB" in done.stdout, len(ids)) == ("Saving: 5.0 MB saved so far\n", True, 1)


@pytest.mark.parametrize(("request_id", "is_deleted"), [(None, True), ("mine", False)])
async def test_cancelling_stops_a_save_that_nobody_could_ask_for_again(monkeypatch, request_id, is_deleted):
    verbs = []

    async def ask(_, verb, request, reply_type):
        verbs.append(verb)
        await asyncio.sleep(0)
        return reply("saving", 1)

    monkeypatch.setattr(Link, "ask", ask)
    saving = asyncio.create_task(
        AsyncClient().snapshot("box", id=request_id, on_progress=lambda _: saving.cancel())
    )
    with pytest.raises(asyncio.CancelledError):
        await saving
    assert ("delete-snapshot" in verbs) == is_deleted
