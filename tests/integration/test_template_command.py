"""Templates through Sandfleet's own clients, and `sandfleet template`."""

import asyncio
import base64
import json

import pytest

from sandfleet.client import BuildFailed, Client, Copy, Run
from sandfleet.kube.resource import SECRETS
from tests.support.world import name_of

pytestmark = pytest.mark.system

DOCKERFILE = """\
FROM python:3.12-slim
ARG UID=7 WORD
ENV PATH=/opt/tools:$PATH SAID="$WORD, \\$5"
WORKDIR /app
COPY --chmod=755 hello /opt/tools/
COPY . .
RUN hello > built && echo $UID >> built && printf 'a\\033]0;title\\007b\\n'
CMD ["touch", "started"]
"""


async def test_a_dockerfile_becomes_a_template_that_the_command_and_the_client_manage(
    live_world, tmp_path, monkeypatch
):
    world, where = live_world, {"namespace": live_world.namespace}
    files = {"Dockerfile": DOCKERFILE, "hello": '#!/bin/sh\necho "$SAID"', ".dockerignore": "[.Dh]*\n!hello"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    async def template(*words, expect=0):
        command = ("sandfleet", "template", *map(str, words), "-n", world.namespace)
        return await world.outputs(*command, expect=expect)

    flags = ("--build-arg", "WORD=it's", "--ready-command", "test -e started", "--cpu-count", 1, "-o", "json")
    printed, log = await template("build", "app:v1", tmp_path, *flags)
    first = json.loads(printed)["build"]
    assert (first["state"], first["tags"], first["cpuCount"]) == ("ready", ["v1"], 1)
    assert "Uploading" in log and "title" in log and "\x1b" not in log
    async with world.client.claim(template="app:v1", **where) as sandbox:
        assert (await sandbox.run("pwd; ls -A; cat built; hello")).stdout.splitlines() == [
            *("/app", "built", "hello", "started"),
            *("it's, $5", "7", "it's, $5"),
        ]

    def with_the_blocking_client():
        with Client(world.stack.nats_url, owner=world.owner) as client:
            calls, heard = client.templates, []
            same = {"dockerfile": tmp_path, "build_args": {"WORD": "it's"}, "cpu_count": 1, **where}
            (tmp_path / "hello").touch()
            again = calls.build("app:v1", ready_command="test -e started", on_log=heard.append, **same)
            assert again.pool == first["pool"]
            assert heard == list(calls.logs(again.id, **where)) and heard

            steps = [Copy("hello", "/copy"), Run("cmp /copy hello && echo equal && exit 3")]
            with pytest.raises(
                BuildFailed, match=r"at steps\[1\]: (?s:.*)exit status 3(?s:.*)equal"
            ) as raised:
                calls.build("app:v1", from_template="app:v1", steps=steps, context=tmp_path, **where)
            assert (raised.value.build.step, calls.get("app:v1", **where).build.id) == ("2", again.id)
            assert calls.tag("app:v1", "stable", **where).id == again.id
            assert not calls.exists("app:other", **where)
            return again

    again = await asyncio.to_thread(with_the_blocking_client)
    (logs, _), (builds, _), (listed, _) = await asyncio.gather(
        template("logs", "app"), template("inspect", "app"), template("list")
    )
    assert "[2] equal\n" in logs
    assert [line.split()[1] for line in builds.splitlines()[1:3]] == ["error", "ready"]
    assert builds.splitlines()[2].split()[:3] == [again.id, "ready", "stable,v1"]
    assert listed.splitlines()[1].split()[:3] == ["app", "ready", "1"]
    assert (await template("untag", "app", "stable"))[0] == "tags of app: v1\n"

    # A cancelled call cancels its build, and so does the command.
    calls, has_begun = world.client.templates, asyncio.Event()
    slow = {"from_template": "app:v1", "steps": [Run("sleep 600")], "on_log": lambda _: has_begun.set()}
    building = asyncio.create_task(calls.build("app:slow", **slow, **where))
    await asyncio.wait_for(has_begun.wait(), 60)
    building.cancel()
    await asyncio.wait([building])
    assert (await calls.builds("app", **where))[0].state == "error"
    monkeypatch.setenv("SANDFLEET_REGISTRY_PASSWORD", "hunter2")
    private = ("--image", "ghcr.io/acme/env", "--registry-user", "ci", "--run", "sleep 600", "--no-wait")
    assert "hunter2" not in "".join(await template("build", "app:private", *private))
    [secret] = [each for each in await world.objects(SECRETS) if name_of(each).startswith("tpl-pull-")]
    assert b"hunter2" in base64.b64decode(secret["data"][".dockerconfigjson"])
    assert "cancelled" in (await template("cancel", "app:private"))[0]
    assert (await template("delete", "app"))[0] == "deleted app\n"
