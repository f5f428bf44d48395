"""E2B's template API, from the unmodified Python SDK."""

import asyncio
import hashlib
import io
import os
import random
import tarfile
import traceback
import uuid

import pytest
from e2b import (
    AsyncSandbox,
    AsyncTemplate,
    BuildException,
    RateLimitException,
    SandboxException,
    SandboxQuery,
    Template,
    TemplateException,
    wait_for_file,
)
from yarl import URL

from tests.support.agent_pools import agent_spec, api_key
from tests.support.waiting import eventually

pytestmark = pytest.mark.system

IMAGE = "python:3.12"
TOOLS = "pip npm bun apt-get git"
# Functions, which come before any PATH that a profile sets. Each notes how it was called.
STAND_INS = "\n".join(
    f'{tool}() {{ echo "$(id -un) {tool} $*" >> /var/tmp/calls; }}' for tool in TOOLS.split()
)
DOCKERFILE = """FROM python:3.12
ARG WORD=unset
ENV WORD=docker
WORKDIR /srv/task
COPY notes.txt .
RUN echo "$WORD $(id -un)" > made
"""


@pytest.fixture
async def world(e2b_world):
    await e2b_world.apply_pool(0, "base", **agent_spec())
    return e2b_world


def plain(**options):
    return Template(**options).from_image(IMAGE)


async def output(sandbox, command):
    return (await sandbox.commands.run(command)).stdout.strip()


async def pages(paginator):
    found = []
    while paginator.has_next:
        found.append(await paginator.next_items())
    return found


async def ask(world, method, url, **options):
    """A path is asked with the key, and a whole URL without."""
    if url.startswith("/"):
        url, options["headers"] = os.environ["E2B_API_URL"] + url, {"X-API-KEY": os.environ["E2B_API_KEY"]}
    async with world.http.request(method, url, **options) as answer:
        return answer.status, await answer.json(content_type=None)


async def test_every_builder_method_shapes_the_sandbox_and_an_unchanged_build_runs_nothing(world, tmp_path):
    large = random.Random(0).randbytes(1_500_000)  # Several parts, and over the limit of other bodies.
    for path, content in {
        "src/a.py": b"a",
        "src/deep/b.py": b"b",
        "src/skip.log": b"",
        "large": large,
    }.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content)
    (tmp_path / ".dockerignore").write_text("**/*.log\n")
    (tmp_path / "stand-ins").write_text(STAND_INS)
    template = (
        plain(file_context_path=tmp_path)
        .copy("stand-ins", "/opt/", user="root", mode=0o644)
        .set_envs({"BASH_ENV": "/opt/stand-ins"})
        # Without the stand-ins the build stops here, so no real tool goes to the network.
        .run_cmd([f"declare -F {TOOLS}", "install -m 666 /dev/null /var/tmp/calls"])
        .pip_install("six", g=False)
        .npm_install("left-pad")
        .bun_install("zod")
        .apt_install("jq")
        .git_clone("https://example.com/a.git", "/tmp/a", depth=1)
        .set_user("user")
        .set_workdir("/srv/app")
        .set_envs({"WORD": "built", "TWICE": "$HOME:$HOME"})
        .copy_items([{"src": "src", "dest": "lib"}, {"src": "large", "dest": "large", "gzip": False}])
        .make_dir("made", mode=0o700)
        .rename("lib/a.py", "made/a.py")
        .make_symlink("made/a.py", "link")
        .remove("lib/deep", recursive=True)
        .run_cmd("seq 250; echo $RANDOM$RANDOM > stamp")
        .set_start_cmd("echo $WORD $(id -un) > /tmp/started; exec sleep 600", wait_for_file("/tmp/started"))
    )
    logs = []

    built = await AsyncTemplate.build(
        template, "app:v1", cpu_count=1, memory_mb=512, on_build_logs=logs.append
    )

    numbers = [word for entry in logs if (word := entry.message.split()[-1]).isdecimal()]
    assert " ".join(map(str, range(1, 251))) in " ".join(numbers)
    sandbox = await AsyncSandbox.create(
        "app:v1", timeout=86400, allow_internet_access=True, network={}, cpu_count=1, memory_mb=512
    )
    stamp = await output(sandbox, "cat stamp")
    assert await output(
        sandbox, "echo $(id -un) $PWD $TWICE $(cat /tmp/started link) $(stat -c %U:%a made)"
    ) == ("user /srv/app /home/user:/home/user built user a user:700")
    assert (
        await output(sandbox, "find lib -mindepth 1; sha256sum < large")
        == f"{hashlib.sha256(large).hexdigest()}  -"
    )
    calls = await output(sandbox, "cat /var/tmp/calls")
    for call in (
        "user pip install --user six",
        "user npm install left-pad",
        "bun install",
        "root apt-get install",
        "git clone",
    ):
        assert call in calls
    info = await sandbox.get_info()
    assert (info.template_id, info.name, info.cpu_count, info.memory_mb) == (built.template_id, "app", 1, 512)

    again = await AsyncTemplate.build(template, "app", cpu_count=1, memory_mb=512)
    other = await AsyncSandbox.create(again.template_id)
    assert await output(other, "cat stamp") == await output(sandbox, "cat stamp") == stamp
    [listed] = await pages(AsyncSandbox.list(SandboxQuery(template="app")))
    assert {each.sandbox_id for each in listed} == {sandbox.sandbox_id, other.sandbox_id}

    connect = f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
    assert (await ask(world, "POST", connect, json={"cpuCount": 1, "memoryMB": 512}))[0] == 200
    status, answer = await ask(world, "POST", connect, json={"memoryMB": 1024})
    assert status == 400 and "memoryMB=1024" in answer["message"] and "has memoryMB=512" in answer["message"]
    with pytest.raises(SandboxException, match=r"400.*cpuCount=4.*has cpuCount=1"):
        await AsyncSandbox.create("app", cpu_count=4)
    with pytest.raises(TemplateException, match=r"400"):
        await AsyncTemplate.delete("app")
    await sandbox.create_snapshot(name="app")
    with pytest.raises(TemplateException, match=r"409.*both a template and a snapshot"):
        await AsyncTemplate.delete("app")

    await world.apply_owner(maxSandboxes=2, templates={"maxBuilds": 1})
    with pytest.raises(RateLimitException, match="maximum number of concurrent sandboxes"):
        await AsyncSandbox.create("app")

    async def is_refused():
        status, answer = await ask(world, "POST", "/v3/templates", json={"name": f"a{uuid.uuid4()}"})
        return status == 429 and "maximum number of concurrent" in answer["message"]

    await eventually(is_refused)


async def test_a_dockerfile_builds_and_a_failed_step_points_at_its_line_and_keeps_the_last_build(
    world, tmp_path
):
    (tmp_path / "notes.txt").write_text("notes")
    good = await asyncio.to_thread(
        Template.build, Template(file_context_path=tmp_path).from_dockerfile(DOCKERFILE), "task"
    )
    broken = Template().from_template("task")
    broken = broken.run_cmd("cat /srv/task/made; exit 7")
    broken = broken.run_cmd("true")
    logs = []

    with pytest.raises(BuildException, match="7") as failure:
        await AsyncTemplate.build(broken, "task", on_build_logs=logs.append)

    assert "exit 7" in traceback.extract_tb(failure.value.__traceback__)[-1].line
    assert any("docker root" in entry.message for entry in logs)
    info = await AsyncTemplate.get_info("task")
    assert (info.build_status, info.default_build.build_id, info.build_count) == ("error", good.build_id, 2)
    [[failed], [ready]] = await pages(AsyncTemplate.list_builds("task", limit=1))
    assert (failed.status, failed.tags, ready.build_id, ready.tags) == (
        "error",
        [],
        good.build_id,
        ["default"],
    )
    assert await pages(AsyncTemplate.list_builds("task", statuses=["error"])) == [[failed]]
    sandbox = await AsyncSandbox.create("task")
    assert (
        await output(sandbox, "echo $(id -un) $PWD $(cat notes.txt made)")
        == "user /srv/task notesdocker root"
    )
    with pytest.raises(SandboxException, match=r"404.*not found.*does not exist"):
        await AsyncSandbox.create(f"task:{failed.build_id}")


async def test_a_template_is_its_owners_alone_from_its_first_log_line_through_tags_to_its_deletion(world):
    theirs = {"api_key": await api_key(world, owner=f"{world.owner}-2")}
    with pytest.raises(TemplateException, match=r"404"):
        await AsyncTemplate.get_tags("slow")
    slow = await AsyncTemplate.build_in_background(
        Template().from_template("base").run_cmd("echo $((6*7)); sleep 5"), "slow"
    )

    async def has_logged():
        status = await AsyncTemplate.get_build_status(slow)
        return any(entry.message.endswith("42") for entry in status.log_entries) and status

    assert (await eventually(has_logged)).status == "building"
    assert not await AsyncTemplate.exists("slow") and await AsyncTemplate.get_tags("slow") == []
    with pytest.raises(SandboxException, match=r"404.*does not exist"):
        await AsyncSandbox.create(f"slow:{slow.build_id}")
    assert await pages(AsyncSandbox.list()) == [[]]

    built = await AsyncTemplate.build(plain(), "Mine:v1", tags=["v1.0"], cpu_count=4, memory_mb=256)
    assert (built.template_id, sorted(built.tags)) == ("mine", ["v1", "v1.0"])
    names = ("base", "mine", f"{world.owner}/mine:v1", "mine:default", "nobody/mine", "a b")
    assert [await AsyncTemplate.exists(name) for name in names] == [True] * 3 + [False] * 3
    assigned = await AsyncTemplate.assign_tags("mine:v1", ["default", "stable"])
    assert (assigned.build_id, assigned.tags) == (built.build_id, ["default", "stable"])
    await AsyncTemplate.remove_tags("mine", ["v1", "v1.0"])
    tags = {each.tag: each.build_id for each in await AsyncTemplate.get_tags("mine")}
    assert tags == dict.fromkeys(("default", "stable"), built.build_id)
    [[base, mine], [_]] = await pages(AsyncTemplate.list(limit=2))
    assert (base.template_id, base.is_default, (await AsyncTemplate.get_info("base")).public) == (
        "base",
        True,
        True,
    )
    assert (mine.names, mine.build_id, mine.cpu_count, mine.memory_mb, mine.public) == (
        [f"{world.owner}/mine"],
        built.build_id,
        4,
        256,
        False,
    )

    assert [[each.template_id for each in page] for page in await pages(AsyncTemplate.list(**theirs))] == [
        ["base"]
    ]
    assert not await AsyncTemplate.exists("mine", **theirs) and not await AsyncTemplate.delete(
        "mine", **theirs
    )
    for call in (
        AsyncSandbox.create(f"mine:{built.build_id}", **theirs),
        AsyncTemplate.get_build_status(built, **theirs),
        AsyncTemplate.assign_tags("mine", "stolen", **theirs),
    ):
        with pytest.raises(Exception, match=r"404"):
            await call

    recipe, start = {"fromImage": IMAGE}, f"/v2/templates/mine/builds/{built.build_id}"
    aws = {"type": "aws", "awsAccessKeyId": "a", "awsSecretAccessKey": "b", "awsRegion": "c"}
    for method, path, body, words in [
        ("POST", "/v3/templates", {"name": "a b"}, "the name 'a b'"),
        ("POST", "/v3/templates", {"name": "a", "cpuCount": 3}, "cpuCount"),
        ("POST", "/v3/templates", {"name": "a", "maxMemoryMB": 2048}, "maxMemoryMB"),
        ("POST", "/v3/templates", {"name": "mine:big", "minFreeDiskMb": 1 << 30}, "minFreeDiskMb"),
        ("POST", start, recipe | {"startCmd": "true"}, "build"),
        ("POST", start, recipe | {"steps": [{"type": "ADD", "args": ["a"]}]}, "type"),
        ("POST", start, recipe | {"fromImageRegistry": aws}, "the type aws"),
        ("GET", "/templates/mine/files/abc", None, "hexadecimal"),
        ("GET", f"/templates/mine/builds/{built.build_id}/status?logsOffset=-1", None, "logsOffset"),
        ("DELETE", "/templates/tags", {"name": "mine", "tags": ["default"]}, "default"),
        ("DELETE", "/templates/tags", {"name": "mine:v1", "tags": ["stable"]}, "the name 'mine:v1'"),
        ("DELETE", "/templates/mine:stable", None, "names one build"),
        ("PATCH", "/v2/templates/mine", {"public": True}, "does not support public templates"),
    ]:
        status, answer = await ask(world, method, path, json=body)
        assert status == 400 and words in answer["message"], (path, answer)
    assert await ask(world, "GET", "/templates/mine/builds?statuses=waiting") == (200, [])

    assert [await AsyncTemplate.delete("mine") for _ in range(2)] == [True, False]
    assert not await AsyncTemplate.exists("mine")


async def test_an_upload_url_needs_no_key_and_a_mapped_metadata_key_gives_its_image(world):
    archive, files = io.BytesIO(), f"/templates/any/files/{'a' * 64}"
    tarfile.open(fileobj=archive, mode="w").close()
    status, link = await ask(world, "GET", files)
    assert (status, link["present"]) == (201, False)
    world.restart_afterwards("e2b-api")
    await world.restart("e2b-api", image_metadata_key="task/image")  # As another replica would be.

    for wrong in (link["url"].replace("a" * 64, "b" * 64), str(URL(link["url"]).with_query(None))):
        assert (await ask(world, "PUT", wrong, data=archive.getvalue()))[0] == 403
    assert (await ask(world, "PUT", link["url"], data=archive.getvalue(), chunked=True))[0] == 411
    assert (await ask(world, "PUT", link["url"], data=archive.getvalue()))[0] == 200
    assert (await ask(world, "GET", files))[1]["present"]

    made = await asyncio.gather(*(AsyncSandbox.create(metadata={"task/image": IMAGE}) for _ in range(2)))

    [name] = {(await sandbox.get_info()).template_id for sandbox in made}
    assert (await AsyncTemplate.get_info(name)).build_count == 1
    pod = await world.pod_of((await world.client.get(made[0].sandbox_id)).name)
    assert "python" in pod["spec"]["containers"][0]["image"]
    with pytest.raises(SandboxException, match=r"403.*registry.invalid"):
        await AsyncSandbox.create(metadata={"task/image": "registry.invalid/task"})
    with pytest.raises(SandboxException, match=r"400.*'task/image' with a template"):
        await AsyncSandbox.create("other", metadata={"task/image": IMAGE})
