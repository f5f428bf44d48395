"""The claim steps for pools that run the agent: init and volume mounts."""

import asyncio
import base64
import json
import secrets
from pathlib import Path

import pytest

from sandfleet.bus.streams import last_message
from sandfleet.client import SandfleetError, SetupFailed
from sandfleet.envd.caller import AgentUnavailable, connect
from sandfleet.kube.resource import SECRETS, VOLUMES
from sandfleet.messages.requests import ClaimRequest
from sandfleet.resources.keys.agent_keys import SECRET_NAME
from sandfleet.resources.names import SANDBOX_CLAIMS, SANDBOXES, SYSTEM_NAMESPACE
from tests.support.agent_pools import agent_spec, claim, container_of, pod_home
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import code

VALUE = "s3cret $(value) 'é'"
SHOW = 'printf %s "$KEY"'
DRIVER = "folders.csi.test"
PLUGIN = (Path(__file__).parents[1] / "support" / "csi_plugin.py").read_text()


async def identity(world, name):
    pod = await world.pod_of(name)
    assert pod and pod["status"].get("podIP")
    try:
        async with connect(pod["status"]["podIP"], pod["metadata"]["uid"]) as agent:
            return agent.identity
    except AgentUnavailable as error:
        raise AssertionError from error


async def test_g8_variables_reach_a_warm_sandbox_and_are_kept_in_its_secret_alone(live_world):
    world = live_world
    await world.full_pool(2, **agent_spec())

    sandbox = await claim(world, id="job", env_vars={"KEY": VALUE})
    assert (await identity(world, sandbox.name)).initialised
    plain = await claim(world, timeout_seconds=0)

    assert sandbox.metrics.lock_type == "update"
    assert sandbox.metrics.init_runtime_seconds > 0 == sandbox.metrics.volume_mount_seconds
    assert await world.metric("claimer", "sandfleet_claim_init_runtime_seconds_count") >= 2
    assert [(await each.run(SHOW)).stdout for each in (sandbox, plain)] == [VALUE, ""]
    whole, [secret] = await world.sandbox(sandbox.name), await world.objects(SECRETS)
    assert secret["metadata"]["ownerReferences"][0]["uid"] == whole["metadata"]["uid"]
    assert (await claim(world, id="job", env_vars={"KEY": VALUE})).id == sandbox.id
    assert code(await world.claim("job", envVars={"KEY": "another"})) == "conflict"

    await eventually(lambda: world.events("claimed"))
    streams = ("OBJECTS_hub", "RECORDS", "EVENTS", "RESULTS", "ROUTES")
    seen = [each.body for name in streams for each in await world.stored(f"SANDFLEET_{name}", ">")]
    seen += [json.dumps([whole, await world.pod(sandbox.name)]).encode()]
    seen += [log.read_bytes() for log in (world.stack.directory / "logs").rglob("*.log")]
    guessable = ClaimRequest.parse(world.claim_body("job", envVars={"KEY": VALUE})).digest()
    assert not [text for text in seen if b"s3cret" in text or guessable.encode() in text]

    await sandbox.release()
    await world.wait_until_gone(SECRETS, secret["metadata"]["name"])


@pytest.mark.system
async def test_the_agent_is_initialised_again_after_a_resume_and_after_a_restart(live_world):
    world = live_world
    await world.apply_pool(0, **agent_spec())
    sandbox = await claim(world, env_vars={"KEY": VALUE})

    await sandbox.pause(mode="files")
    await sandbox.resume()
    assert (await identity(world, sandbox.name)).initialised

    await sandbox.pause(mode="files")
    await world.kube.patch(SANDBOXES, world.namespace, sandbox.name, {"spec": {"paused": False}})

    async def is_initialised():
        return (await identity(world, sandbox.name)).initialised

    await eventually(is_initialised)

    await world.stop("pod-keeper")  # So the Sandbox shows nothing of the restart, and the gateway must ask.
    first = await identity(world, sandbox.name)
    await sandbox.run("(until rm die; do sleep 0.05; done; kill -KILL $PPID) >/dev/null 2>&1 &")
    (await pod_home(world, sandbox.name) / "home" / "user" / "die").touch()

    async def restarted():
        now = await identity(world, sandbox.name)
        assert now.boot != first.boot
        return now

    assert not (await eventually(restarted)).initialised
    assert (await sandbox.run(SHOW)).stdout == VALUE


@pytest.mark.system
async def test_g2_another_claimer_finishes_the_init_with_the_same_sandbox(live_world):
    world, spec = live_world, agent_spec()
    container = container_of(spec)
    container["command"][-1] = f"until [ -e ~/go ]; do sleep 0.05; done\n{container['command'][-1]}"
    del container["readinessProbe"]
    await world.full_pool(1, **spec)

    claiming = asyncio.create_task(claim(world, id="job", env_vars={"KEY": VALUE}))
    waiting = await world.wait_for_step("job", "waiting_ready", "its agent has yet to take its init")
    assert (await world.client.get(waiting["sandbox"]["id"])).token is None
    await world.kill("claimer")
    (await pod_home(world, waiting["sandbox"]["name"]) / "go").touch()
    await world.start("claimer")

    sandbox = await claiming
    assert await world.locks() == {waiting["sandbox"]["name"]: "job"}
    assert (await sandbox.run(SHOW)).stdout == VALUE


@pytest.mark.system
async def test_g2_a_lock_that_hands_over_is_initialised_by_a_successor_even_without_its_record(live_world):
    world, jobs = live_world, ("recorded", "lost")
    await world.apply_pool(2, **agent_spec())
    proxy = await world.start_behind_proxy("claimer")

    async def takes_one_write():
        """On a busy machine an agent may be too slow for that."""
        await world.wait_until_full(2)
        sandbox = await claim(world)
        assert (await identity(world, sandbox.name)).initialised
        generation = (await world.sandbox(sandbox.name))["metadata"]["generation"]
        await sandbox.release()
        return generation == 2

    await eventually(takes_one_write)
    await world.full_pool(2, **agent_spec())
    # Enough connections are opened first, since a handshake would be held up too.
    proxy.requests_flow.clear()
    held = proxy.held
    looks = asyncio.gather(*(world.ask("get", {"sandbox": "a" * 20}, f"{world.owner}-{n}") for n in range(4)))
    await eventually(lambda: proxy.held >= held + 4)
    proxy.requests_flow.set()
    await looks
    proxy.replies_flow.clear()
    claims = [asyncio.create_task(claim(world, id=job, env_vars={"KEY": VALUE})) for job in jobs]

    async def locked():
        return sorted((await world.locks()).values())

    await eventually_equal(locked, sorted(jobs))
    await world.kill("claimer")
    locks = await world.locks()
    assert not [name for name in locks if (await identity(world, name)).initialised]
    purged = {"filter": f"sandfleet.internal.records.*.claim.{world.owner}.lost"}
    answer = await world.bus.jetstream_request(
        "$JS.API.STREAM.PURGE.SANDFLEET_RECORDS", json.dumps(purged).encode()
    )
    assert answer["purged"] == 1
    await world.start("claimer")

    sandboxes = await asyncio.gather(*claims)
    assert {each.name: each.claim for each in sandboxes} == locks == await world.locks()
    assert [(await identity(world, name)).initialised for name in locks] == [True, True]
    assert [(await each.run(SHOW)).stdout for each in sandboxes] == [VALUE, VALUE]
    assert len(await world.objects(SECRETS)) == 2


@pytest.mark.system
async def test_g11_warm_and_claimed_sandboxes_outlast_a_rotation_of_both_kinds_of_key(live_world):
    world, variables = live_world, {"KEY": VALUE}
    await world.full_pool(2, **agent_spec())
    warm, held = await world.warm_names(), await claim(world, id="job", env_vars=variables)
    await world.stop("pool-scaler")
    old = (await world.kube.get(SECRETS, SYSTEM_NAMESPACE, SECRET_NAME))["data"]["keys"]
    both = f"{secrets.token_hex(3)}:{secrets.token_hex(32)},{base64.b64decode(old).decode()}"
    await world.kube.patch(SECRETS, SYSTEM_NAMESPACE, SECRET_NAME, {"stringData": {"keys": both}})
    first, second = (
        world.stack.service_env("claimer")["SANDFLEET_SIGNING_KEYS"],
        f"k2:{secrets.token_hex(32)}",
    )

    async def sign_with(keys):
        await asyncio.gather(*(world.restart(name, signing_keys=keys) for name in ("claimer", "gateway")))

    await asyncio.gather(
        held.pause(mode="files"), *(world.delete(SANDBOXES, n) for n in await world.warm_names() - warm)
    )
    await sign_with(f"{second},{first}")
    assert (await claim(world, id="job", env_vars=variables)).token == held.token
    await held.resume()
    assert (await held.run(SHOW)).stdout == VALUE

    await sign_with(second)
    sandbox = await claim(world, env_vars=variables)
    assert sandbox.name in warm and ".k2." in sandbox.token
    assert (await sandbox.run(SHOW)).stdout == VALUE


async def test_what_needs_the_agent_is_refused_by_name_and_spends_nothing(world, both_template_forms):
    await world.full_pool(1)
    await world.full_pool(1, "agents", agent={}, allowedVolumes=["data-*"])
    volume = {"pvName": "data-none", "mountPath": "/data"}

    for fields, expected, words in [
        ({"envVars": {"KEY": VALUE}}, "invalid", "envVars: pool pool does not run the agent"),
        ({"dynamicVolumesMount": [volume]}, "invalid", "dynamicVolumesMount: pool pool does not run"),
        ({"requiredFeatures": ["diskOnlyPause"]}, "invalid", "pool pool does not run the agent"),
        ({"pool": "agents", "envVars": {f"KEY={VALUE}": ""}}, "invalid", "the name 'KEY' must not"),
        ({"pool": "agents", "envVars": {"KEY": "\0"}}, "invalid", "the value of 'KEY' must not hold NUL"),
        (
            {"pool": "agents", "envVars": {"KEY": "x"}, "skipInitRuntime": True},
            "invalid",
            "rules out envVars",
        ),
        ({"pool": "agents", "dynamicVolumesMount": [volume]}, "invalid", "no PersistentVolume data-none"),
        (
            {"pool": "agents", "dynamicVolumesMount": [volume | {"pvName": "x"}]},
            "forbidden",
            "allowedVolumes",
        ),
        ({"dynamicVolumesMount": [volume | {"mountPath": "/a/../b"}]}, "invalid", "mountPath: '/a/../b'"),
        ({"dynamicVolumesMount": [volume | {"subPath": "a"}]}, "invalid", "subPath: unknown field"),
    ]:
        error = (await world.claim(secrets.token_hex(4), **fields))["error"]
        assert (error["code"], words in error["message"], "s3cret" in error["message"]) == (
            expected,
            True,
            False,
        ), error
    assert await world.locks() == {}

    with pytest.raises(SandfleetError, match="pool pool, which does not run the agent"):
        await (await claim(world)).run("true")
    skipped = await claim(world, "agents", skip_init_runtime=True)  # No agent answers on this node.
    assert skipped.metrics.init_runtime_seconds == 0
    with pytest.raises(SetupFailed, match=r"cannot reach the agent.*2 sandboxes were tried"):
        await claim(world, "agents", wait_ready_timeout_seconds=0.2)


async def apply_volume(world, handle, secret_namespace=SYSTEM_NAMESPACE, key="right", mountable_in=None):
    name = f"data-{secrets.token_hex(4)}"
    await world.apply(SECRETS, "Secret", name, secret_namespace, stringData={"key": key})
    csi = {
        "driver": DRIVER,
        "volumeHandle": handle,
        "volumeAttributes": {"key": "right"},
        "nodePublishSecretRef": {"namespace": secret_namespace, "name": name},
    }
    spec = {"capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteMany"], "csi": csi}
    namespaces = f"other, {world.namespace[:-1]}*" if mountable_in is None else mountable_in
    annotations = {"sandfleet.io/mountable-in": namespaces} if namespaces else {}
    await world.kube.create(VOLUMES, {"metadata": {"name": name, "annotations": annotations}, "spec": spec})
    return [{"pvName": name, "mountPath": "~/data"}]


@pytest.mark.system
async def test_a_volume_is_published_with_its_secret_before_the_claim_returns_and_after_a_resume(live_world):
    world, spec = live_world, agent_spec(allowedVolumes=["data-*"])
    main = container_of(spec)
    main["command"][-1] = f"export SANDFLEET_AGENT_CSI_DIRECTORY=/home/user/csi\n{main['command'][-1]}"
    driver = (
        "HOME=/home/user && mkdir -p ~/store/one && echo published > ~/store/one/file && "
        f'exec python3 -c "$0" csi {DRIVER} store'
    )
    sidecar = {"name": "csi", "image": "example:1", "volumeMounts": main["volumeMounts"]}
    spec["template"]["spec"]["containers"].append(sidecar | {"command": ["sh", "-c", driver, PLUGIN]})
    await world.apply_pool(0, **spec)

    sandbox = await claim(world, dynamic_volumes_mount=await apply_volume(world, "one"))
    assert await sandbox.files.read("data/file") == b"published\n"
    assert sandbox.metrics.volume_mount_seconds > 0
    await sandbox.pause(mode="files")
    await sandbox.resume()
    calls = map(json.loads, (await sandbox.files.read(f"csi/{DRIVER}/calls.jsonl")).splitlines())
    assert [call["secrets"] for call in calls if call["method"] == "publish"] == [{"key": "right"}] * 2
    assert await sandbox.files.read("data/file") == b"published\n"
    (child,) = (await sandbox.fork()).sandboxes
    assert await child.files.read("data/file") == b"published\n"
    assert child.metrics.volume_mount_seconds > 0
    await child.release()
    await world.wait_until_gone(SANDBOXES, child.name)

    with pytest.raises(SandfleetError, match=f"must be in the namespace {SYSTEM_NAMESPACE}"):
        await claim(world, dynamic_volumes_mount=await apply_volume(world, "one", world.namespace))
    wrong = await apply_volume(world, "one", key="hush")
    with pytest.raises(SetupFailed, match=r"PERMISSION_DENIED wrong key <secret>.*is kept as") as failed:
        await claim(world, dynamic_volumes_mount=wrong, reserve_failed_sandbox=True)
    for namespaces in ("", f"{world.namespace}-other"):
        closed = await apply_volume(world, "one", key="private", mountable_in=namespaces)
        with pytest.raises(SandfleetError, match=r"forbidden.*sandfleet.io/mountable-in"):
            await claim(world, dynamic_volumes_mount=closed)
    assert set(await world.locks()) == {sandbox.name, failed.value.sandbox.name}

    plan = {"sandfleet.io/agent-setup": json.dumps({"mounts": [closed[0] | {"mountPath": "~/theirs"}]})}
    await world.kube.patch(SANDBOXES, world.namespace, sandbox.name, {"metadata": {"annotations": plan}})
    with pytest.raises(SandfleetError, match=r"setup_failed.*sandfleet.io/mountable-in"):
        await sandbox.resume()
    assert b"private" not in await sandbox.files.read(f"csi/{DRIVER}/calls.jsonl")


@pytest.mark.system
async def test_a_sandbox_claim_passes_its_variables_on_or_skips_the_init(live_world):
    world, owner = live_world, f"ns-{live_world.namespace}"
    await world.apply_pool(0, **agent_spec())
    for name, fields in {"given": {"envVars": {"KEY": VALUE}}, "skipped": {"skipInitRuntime": True}}.items():
        await world.apply(SANDBOX_CLAIMS, "SandboxClaim", name, spec={"templateName": "pool", **fields})
    await world.run(
        "kubectl", "-n", world.namespace, "wait", "sbc", "--all", "--for=condition=Ready", "--timeout=2m"
    )

    async def show(name, expect):
        found = await world.ask("list", {"selector": f"agents.kruise.io/claim-name={name}"}, owner)
        command = ("exec", "--owner", owner, found["sandboxes"][0]["id"], "--", "printenv", "KEY")
        return await world.run("sandfleet", *command, expect=expect)

    given, skipped = await asyncio.gather(show("given", 0), show("skipped", 1))
    assert given == f"{VALUE}\n"
    assert "it was claimed with skipInitRuntime" in skipped


@pytest.mark.system
async def test_a_route_that_leads_to_another_pod_carries_nothing_there(live_world):
    world = live_world
    await world.apply_pool(0, **agent_spec())
    mine, other = await asyncio.gather(claim(world), claim(world))
    await other.run('python3 -m http.server 8000 --bind "$POD_IP" >/dev/null 2>&1 &')

    async def status(sandbox, port, path):
        async with world.http.get(sandbox.url_for(port, path), headers=sandbox.headers) as response:
            return response.status, await response.text()

    async def serves():
        return (await status(other, 8000, "/"))[0] == (await status(other, 49983, "/envs"))[0] == 200

    await eventually(serves)  # Which also leaves the gateway with open connections to that address.
    await world.stop("route-keeper")
    subject = f"sandfleet.internal.routes.{mine.id}"
    route = json.loads((await last_message(world.bus, "SANDFLEET_ROUTES", subject)).body)
    await world.bus.publish_acked(subject, json.dumps(route | {"ip": other.ip}).encode())

    async def is_refused():
        answers = await asyncio.gather(status(mine, 8000, "/"), status(mine, 49983, "/envs"))
        return all(code == 502 and "its own agent does not answer" in text for code, text in answers)

    await eventually(is_refused)
