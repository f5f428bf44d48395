"""Managing secrets: over NATS, with the clients, the command and E2B's SDK. And their keys."""

import asyncio
import base64
import json
import subprocess

import e2b
import pytest

from sandfleet.client import AsyncClient, Client, SandfleetError
from sandfleet.kube.resource import SECRETS
from sandfleet.resources.keys.sealing import SECRET_NAME, secret_set_name
from sandfleet.resources.names import SECRET_SETS, SYSTEM_NAMESPACE
from tests.support.world import code

VALUE = "sk-live-0123456789abcdef"


async def test_secrets_are_kept_per_owner_and_repeats_change_nothing(world):
    create = {"name": " OpenAI_Key ", "value": f"{VALUE}\r\n", "metadata": {"team": "é"}, "requestId": "a"}
    made = (await world.ask("create-secret", create))["secret"]
    assert (made["name"], made["version"], made["metadata"]) == ("openai_key", 1, {"team": "é"})
    assert made["placeholder"] == "${e2b.secrets.openai_key}"
    assert (await world.ask("create-secret", create))["secret"] == made
    assert code(await world.ask("create-secret", create | {"requestId": "b"})) == "conflict"

    updates = [{"secret": made["id"], "value": f"{VALUE}{each}", "requestId": each} for each in "aba"]
    assert [(await world.ask("update-secret", each))["secret"]["version"] for each in updates] == [2, 3, 3]
    stored = await world.kube.get(SECRET_SETS, "", secret_set_name(world.owner))
    assert stored["spec"]["secrets"][0]["notes"] == {"team": "é"}
    assert VALUE not in json.dumps(stored)

    other = world.owner.upper()
    for verb, body in (("secret", {}), ("delete-secret", {}), ("update-secret", {"value": "x"})):
        assert code(await world.ask(verb, {"secret": made["id"]} | body, other)) == "not_found"
    assert (await world.ask("secrets", {}, other))["secrets"] == []

    async with AsyncClient(owner=world.owner, bus=world.bus) as client:
        await asyncio.gather(*(client.secrets.create(f"n{index}", VALUE) for index in range(5)))
        assert await client.secrets.seal(VALUE) == await client.secrets.seal(f"{VALUE}\n")
        assert (await client.secrets.delete("OPENAI_KEY")).id == made["id"]
        assert [each.name for each in await client.secrets.list()] == [f"n{index}" for index in range(5)]


async def test_the_command_never_takes_or_shows_a_value_as_an_argument(world, tmp_path):
    async def sandfleet(*arguments, expect=0):
        shown = "".join(await world.outputs("sandfleet", "secrets", *arguments, expect=expect))
        assert VALUE not in shown
        return shown

    creating = await world.spawn("sandfleet", "secrets", "create", "key", stdin=subprocess.PIPE)
    assert await creating.communicate(f"{VALUE}\n".encode()) == (b"${e2b.secrets.key}\n", b"")
    (file := tmp_path / "key").write_text(f"{VALUE}\r\n", encoding="utf-16")
    assert "version 2" in await sandfleet("update", "key", "--from-file", str(file), "--metadata", "a=b")
    assert "standard input" in await sandfleet("update", "key", VALUE, expect=2)
    assert "no such variable" in await sandfleet("update", "key", "--from-env", VALUE, expect=2)
    assert "metadata a" in await sandfleet("get", "key")
    assert "${e2b.secrets.key}" in await sandfleet("list")
    assert "deleted key" in await sandfleet("delete", "key")


async def test_e2b_s_sdk_manages_secrets(e2b_world):
    secrets = e2b.AsyncSecret
    made = await secrets.create("API-Key", VALUE, {"a": "b"})
    assert (made.name, made.version, made.metadata) == ("api-key", 1, {"a": "b"})
    assert made.secret_id.startswith("sec_")
    assert secrets.fill(made) == secrets.fill("api-key")
    assert await secrets.get_info(made.secret_id) == made
    assert (await secrets.get_info("api-key", include_placeholder=False)).placeholder is None
    updated = await secrets.update("api-key", "next", {})
    assert (updated.version, updated.metadata, updated.created_at) == (2, {}, made.created_at)
    hidden = await secrets.create("hidden", VALUE, randomized_placeholder=True)
    assert secrets.fill(hidden).startswith("${e2b.secrets.v2.")

    pages = secrets.list(limit=1)
    assert [[each.name for each in await pages.next_items()] for _ in "12"] == [["api-key"], ["hidden"]]
    assert not pages.has_next
    with pytest.raises(e2b.SecretException, match=r"409.*already"):
        await secrets.create("api-key", VALUE)
    with pytest.raises(e2b.SecretException, match=r"400.*one line") as refusal:
        await secrets.create("pem", f"{VALUE}\n{VALUE}")
    assert VALUE not in str(refusal.value)
    assert [await secrets.destroy("api-key") for _ in "12"] == [True, False]
    assert [await secrets.exists(name) for name in ("api-key", "no such", "hidden")] == [False, False, True]
    with pytest.raises(e2b.SecretNotFoundException):
        await secrets.update("api-key", VALUE)


async def test_rotating_or_losing_the_sealing_keys_loses_no_secret_silently(world):
    async def keys():
        return base64.b64decode((await world.kube.get(*place))["data"]["keys"]).decode()

    def seal():
        with Client(world.stack.nats_url, owner=world.owner) as client:
            return client.secrets.seal(VALUE)

    place, sealed = (SECRETS, SYSTEM_NAMESPACE, SECRET_NAME), await asyncio.to_thread(seal)
    old = (await keys()).partition(":")[0]
    assert "in use" in await world.run("sandfleet", "sealing-keys", "retire", old, expect=1)
    await world.run("sandfleet", "sealing-keys", "rotate")
    await world.run("sandfleet", "sealing-keys", "retire", old)
    backup = await keys()
    assert old not in backup
    assert await asyncio.to_thread(seal) == sealed

    await world.kube.delete(*place, uid=(await world.kube.get(*place))["metadata"]["uid"])
    try:
        with pytest.raises(SandfleetError, match=f"data_loss.*{SECRET_NAME} is missing"):
            await AsyncClient(owner=f"{world.owner}-new", bus=world.bus).secrets.create("key", VALUE)
        for command in ("list", "rotate"):
            shown = await world.run("sandfleet", "sealing-keys", command, expect=1)
            assert secret_set_name(world.owner) in shown
        assert await world.kube.get(*place) is None
    finally:
        meta = {"namespace": SYSTEM_NAMESPACE, "name": SECRET_NAME}
        await world.kube.create(SECRETS, {"metadata": meta, "stringData": {"keys": backup}})
    assert await asyncio.to_thread(seal) == sealed
