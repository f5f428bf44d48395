"""What the console makes of a sandbox's files and answers."""

import pytest
from aiohttp import web

from sandfleet.client import FileInfo, SandboxInfo, SandfleetError
from sandfleet.console.screens.files import Entry, as_text
from sandfleet.console.screens.inside import distrusting_agent
from sandfleet.console.screens.sandboxes import MAX_MESSAGE_CHARS, row_of
from sandfleet.console.viewer import MAX_ANSWER_BYTES, Viewer
from sandfleet.envd.frames import HEADER
from sandfleet.resources.keys.api_keys import ApiKey
from tests.support.intermediaries import serving


@pytest.mark.parametrize(
    ("content", "is_cut", "text"),
    [
        (b"caf\xc3\xa9", False, "café"),
        (b"caf\xc3", True, "caf"),
        (b"caf\xc3", False, None),
        (b"\x7fELF\0", False, None),
    ],
)
def test_a_file_is_text_even_if_its_cut_falls_inside_a_character(content, is_cut, text):
    assert as_text(content, is_cut=is_cut) == text


@pytest.mark.parametrize("entry", [7, {"name": {"a": 1}}, {"size": "many"}, {"modifiedTime": "never"}])
def test_an_entry_of_any_other_shape_is_an_error_that_names_the_agent(entry):
    with pytest.raises(SandfleetError, match="unavailable: the sandbox's agent"), distrusting_agent():
        Entry.model_validate(vars(FileInfo.of(entry)))


async def test_an_agent_cannot_fill_the_memory_that_all_owners_share():
    async def agent(request):
        if request.path.endswith("/Connect"):
            return web.Response(body=HEADER.pack(0, MAX_ANSWER_BYTES + 1))
        return web.Response(body=b"{}".ljust(MAX_ANSWER_BYTES + 1))

    viewer = Viewer(None, None, ("hash", ApiKey(name="key", owner="alice", namespace="default")))
    async with serving(agent) as port, viewer.client._http.session:
        names = dict.fromkeys(("id", "cluster", "namespace", "name", "state", "token"), "x")
        info = SandboxInfo(**names, url=f"http://127.0.0.1:{port}", features=["agent"])
        sandbox = viewer.client._handle(info)
        with pytest.raises(SandfleetError, match="the answer is over 8 MiB"):
            await sandbox.files.list()
        with pytest.raises(SandfleetError, match="sent a message of 8388609 bytes"):
            await anext(sandbox.agent.stream("process.Process/Connect", {}, None, None))


def test_a_row_has_no_token_and_no_long_text():
    where = {"id": "a", "cluster": "hub", "namespace": "default", "name": "a", "state": "running"}
    secret = {"token": "secret", "preview_token": "secret", "annotations": {"note": "secret"}}
    row = row_of(SandboxInfo(**where, **secret, message="x" * 5000))
    assert "secret" not in str(row) and len(row["message"]) == MAX_MESSAGE_CHARS
