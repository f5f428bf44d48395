"""An agent that is root, with accounts and homes of its own in a mount namespace."""

import json
import os
import shlex
from dataclasses import replace

import pytest

from sandfleet.envd.caller import AgentRefused, AgentUnavailable, StillPreparing
from sandfleet.envd.preparation import PREPARATION_VARIABLE, Stage
from sandfleet.envd.user_namespace import BY_RUNTIME, CONFINED_BY_VARIABLE
from tests.support.agents import SIGNER
from tests.support.snapshot_agents import Box

PREPARATION = {"snapshot": "any", "workdir": "app", "startCommand": "echo $(id -un) >> starts"}
OWN_FOLDERS = ("/etc", "/home", "/run", "/usr/local/bin")


def with_own_folders(directory):
    for folder in OWN_FOLDERS:
        (directory / folder[1:]).mkdir(parents=True)
    (directory / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\ntaken:x:1000:1000::/:/bin/sh\n")
    (directory / "etc/group").write_text("root:x:0:\n")
    mounts = [shlex.join(["mount", "--bind", f"{directory}{folder}", folder]) for folder in OWN_FOLDERS]
    return "unshare", "--mount", "sh", "-ec", "; ".join([*mounts, 'exec "$@"']), "sh"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can add accounts")
async def test_an_agent_is_prepared_once_for_each_container_and_takes_no_init_before(tmp_path):
    async def stage():
        async with box.agent.connect() as agent:
            return agent.identity.stage

    async def prepare():
        async with box.agent.connect() as agent:
            return await agent.prepare(SIGNER, lenient=False)

    with Box(tmp_path / "source") as source:
        snapshot = await source.save()
    env = {PREPARATION_VARIABLE: json.dumps(PREPARATION), CONFINED_BY_VARIABLE: BY_RUNTIME}
    with Box(tmp_path / "box", launcher=with_own_folders(tmp_path / "own"), env=env) as box:
        with pytest.raises(AgentUnavailable, match="waits for its files"):
            await prepare()
        async with box.agent.connect() as agent:
            agent.identity = replace(agent.identity, stage=Stage.WAITING)
            with pytest.raises(AgentUnavailable, match="waits for its files") as refusal:
                await agent.prepare(SIGNER, lenient=False)
        assert refusal.type is not StillPreparing  # Which claimers repeat without a pause or an end.
        await box.restore(snapshot)
        with pytest.raises(AgentUnavailable, match="not prepared yet"):
            await box.agent.initialise()
        assert await prepare() == {"usable": True, "problem": None}
        with pytest.raises(AgentRefused, match="preparation has begun"):
            await box.restore(snapshot)
        assert (box.root / "etc/sudo-rule").read_text() == "#1001 ALL=(ALL:ALL) NOPASSWD: ALL\n"

        box.agent.stop()
        box.start()
        assert (await stage(), (await prepare())["usable"]) == (Stage.PREPARED, True)
        await box.agent.initialise()
        shown = await box.agent.sdk().commands.run("echo $(id -u) $PWD $(cat starts)")
        assert shown.stdout == "1001 /home/user/app user\n"

        box.agent.stop()
        box.marker.touch()  # As a new container would have it.
        box.start()
        assert await stage() == Stage.LACKS_FILES


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can add accounts")
async def test_a_sandbox_that_has_lost_its_account_keeps_its_folder_and_variables(tmp_path):
    env = {PREPARATION_VARIABLE: json.dumps({"user": "gone", "workdir": "/usr", "env": {"COLOUR": "blue"}})}
    with Box(tmp_path / "box", launcher=with_own_folders(tmp_path / "own"), env=env) as box:
        async with box.agent.connect() as agent:
            outcome = await agent.prepare(SIGNER, lenient=True)
        assert outcome["usable"] and "no user 'gone'" in outcome["problem"]
        await box.agent.initialise()
        assert (await box.agent.sdk().commands.run("echo $PWD $COLOUR")).stdout == "/usr blue\n"
