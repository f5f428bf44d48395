"""Run with e2b 2.25 first on the path. It takes the older routes, and after a connect sends just a token."""

import asyncio
from importlib.metadata import version
from pathlib import Path
from urllib.request import urlopen

from e2b import AsyncSandbox, Sandbox, SandboxQuery, Template

assert version("e2b").startswith("2.25."), version("e2b")

made = Sandbox.create(envs={"KEY": "value"}, metadata={"a b": "c&d"}, secure=False)
assert made.commands.run("echo $KEY").stdout == "value\n"
made.files.write("file", "content")
with urlopen(made.download_url("file")) as download:
    assert download.read() == b"content"
assert [each.sandbox_id for each in Sandbox.list(SandboxQuery({"a b": "c&d"})).next_items()] == [
    made.sandbox_id
]
made.set_timeout(600)
assert made.get_metrics()[-1].mem_total > 0
running = made.commands.run("sleep 600", background=True)
running.disconnect()
made.pause()
assert made.get_info().state == "paused"

again = Sandbox.connect(made.sandbox_id)
assert again.is_running()
assert [each.pid for each in again.commands.list()] == [running.pid]
assert again.commands.run("echo $KEY; cat file").stdout == "value\ncontent"


async def finish():
    sandbox = await AsyncSandbox.connect(made.sandbox_id)
    assert await sandbox.files.read("file") == "content"
    assert (await sandbox.commands.run("echo $KEY")).stdout == "value\n"
    assert await sandbox.kill()
    assert not await sandbox.is_running()


asyncio.run(finish())

Path("uploaded").write_text("content")
Template.build(
    Template(file_context_path=".").from_image("python:3.12").copy("uploaded", "/srv/"), alias="old"
)
assert Template.exists("old")
with Sandbox.create("old") as built:
    assert built.files.read("/srv/uploaded") == "content"
print("passed")
