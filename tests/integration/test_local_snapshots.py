"""A snapshot carries what a sandbox of the local stack changed into another, whatever its Pod."""

import asyncio
from contextlib import aclosing

import pytest

from sandfleet.envd import caller
from sandfleet.resources.keys.agent_keys import AgentKeys
from sandfleet.resources.names import SYSTEM_NAMESPACE
from tests.support.agent_pools import agent_spec, claim, container_of
from tests.support.packages import NPM_INSTALL, PIP_INSTALL, write_npm_package, write_wheel


async def output(sandbox, command):
    result = await sandbox.run(command)
    assert result.exit_code == 0, result.stderr
    return result.stdout.strip()


async def copy(world, source, target):
    """From agent to agent. Returns the snapshot's size."""
    signer, size = await AgentKeys(world.kube, SYSTEM_NAMESPACE).signer(), 0

    async def connection(sandbox):
        return caller.connect(sandbox.ip, (await world.pod(sandbox.name))["metadata"]["uid"])

    async def counted(pieces):
        nonlocal size
        async for piece in pieces:
            size += len(piece)
            yield piece

    async with (
        await connection(source) as saving,
        await connection(target) as restoring,
        aclosing(saving.save(signer, volumes=True)) as pieces,
    ):
        await restoring.restore(signer, counted(pieces))
    return size


@pytest.mark.system
@pytest.mark.parametrize("has_volume", [True, False])
async def test_installs_and_changes_of_the_system_reach_a_copy_of_a_copy(live_world, tmp_path, has_volume):
    world, spec = live_world, agent_spec()
    if not has_volume:
        del spec["volumeClaimTemplates"]
        container_of(spec)["volumeMounts"] = []
    container_of(spec)["volumeMounts"].append({"name": "more", "mountPath": "/data"})
    spec["template"]["spec"]["volumes"] = [{"name": "more", "emptyDir": {}}]
    await world.apply_pool(0, **spec)
    first, second, third = await asyncio.gather(*(claim(world) for _ in range(3)))
    assert await copy(world, first, third) < 20_000
    wheel, tool = write_wheel(tmp_path, "mine"), write_npm_package(tmp_path, "tool")
    for package in (wheel, tool):
        await first.files.write(f"/tmp/{package.name}", package.read_bytes())
    await output(
        first,
        f"""set -e
        {PIP_INSTALL} /tmp/{wheel.name}; {NPM_INSTALL} -g /tmp/{tool.name}
        ln -sf /bin/false "$(command -v python3)"  # By which the agent was started.
        for each in / /etc /usr/local/bin /opt /var/tmp /tmp /data ~; do echo x > $each/mark; done
        rm /etc/profile; rm -r /etc/skel; mkdir /etc/skel; touch /etc/skel/only
        mkdir -p /etc/shut/in; echo x > /etc/shut/in/mark; chmod 0 /etc/shut/in/mark /etc/shut/in /etc/shut
        """,
    )

    await copy(world, first, second)
    await first.release()
    await copy(world, second, third)

    assert await output(third, "mine; tool") == "installed\ninstalled"
    await output(third, "cat {,/etc,/usr/local/bin,/opt,/var/tmp,/tmp,/data,~,/home/user/data}/mark")
    assert (
        await output(third, "test ! -e /etc/profile && ls -A /etc/skel && stat -c %a /etc/shut") == "only\n0"
    )
    assert await output(third, "sudo cat /etc/shut/in/mark /etc/hostname") == f"x\n{third.name}"
    await output(third, "echo own > /home/user/data/own && test -e /data/own")
    await output(second, "test ! -e /data/own")
