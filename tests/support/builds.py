"""Builds through the NATS verbs, and archives for their COPY steps."""

import contextlib
import hashlib
import io
import tarfile
import uuid
from dataclasses import dataclass

from nats.errors import NoRespondersError

from sandfleet.client.uploads import send_upload
from sandfleet.resources import names
from sandfleet.resources.names import TEMPLATE_BUILDS
from sandfleet.resources.templates.objects import TemplateId
from tests.support.waiting import eventually
from tests.support.world import code, pod_template


def entry(name, kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    for field, value in {"type": kind, **fields}.items():
        setattr(info, field, value)
    return info


def archive(files, *empty_entries):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        for name, text in files.items():
            tar.addfile(entry(name, size=len(text)), io.BytesIO(text.encode()))
        for each in empty_entries:
            tar.addfile(each)
    return buffer.getvalue()


def step(kind, *args, **fields):
    return {"type": kind, "args": args, **fields}


async def copy_step(world, data, *args):
    async def chunks():
        yield data

    await send_upload(world.client._link, files_hash := hashlib.sha256(data).hexdigest(), len(data), chunks())
    return step("COPY", *args, filesHash=files_hash)


@dataclass
class Build:
    world: object
    id: str
    owner: str | None

    async def ask(self, verb, **fields):
        async def answer():
            with contextlib.suppress(NoRespondersError):  # A new leader has yet to subscribe.
                reply = await self.world.ask(verb, {"namespace": self.world.namespace, **fields}, self.owner)
                return code(reply) != "unavailable" and reply

        reply = await eventually(answer)
        assert "error" not in reply, reply
        return reply

    async def log(self, offset=0, **fields):
        lines = []
        while True:
            reply = await self.ask("build-status", build=self.id, logsOffset=offset + len(lines), **fields)
            if not reply["logs"]:
                return lines
            lines += [each["message"] for each in reply["logs"]]

    async def wait_for_line(self, line):
        async def has_it():
            log = await self.log()
            assert line in log, log
            return True

        await eventually(has_it)

    async def status(self):
        return (await self.world.kube.get(TEMPLATE_BUILDS, self.world.namespace, self.id))["status"]

    async def ended(self, phase="Ready"):
        """Returns its status."""

        async def is_over():
            status = await self.status()
            assert status["phase"] in ("Ready", "Error"), status
            return status

        status = await eventually(is_over)
        assert status["phase"] == phase, (status, await self.log())
        return status


async def start_build(world, template, *steps, owner=None, **recipe):
    build = Build(world, str(uuid.uuid4()), owner)
    await build.ask("register-build", id=build.id, template=template)
    base = {} if "fromTemplate" in recipe else {"fromImage": "python:3"}
    await build.ask("start-build", build=build.id, steps=steps, **base | recipe)
    return build


async def built_pool(world, name, owner):
    spec = {
        "replicas": 0,
        "owner": owner,
        "template": pod_template(),
        "claimDefaults": {"createOnNoStock": True},
    }
    await world.apply(
        names.SANDBOX_SETS, "SandboxSet", name, None, {"labels": {names.BUILT_LABEL: "true"}}, spec=spec
    )


async def stored_build(world, owner, pool, *tags):
    """As the template builder, which this stack lacks, would leave it."""
    labels = {names.BUILD_OF_LABEL: TemplateId(world.namespace, owner, "app").key.name}
    build, spec = str(uuid.uuid4()), {"owner": owner, "template": "app", "tags": tags}
    await world.apply(names.TEMPLATE_BUILDS, "TemplateBuild", build, None, {"labels": labels}, spec=spec)
    status = {"phase": "Ready", "pool": pool} if pool else {"phase": "Building"}
    await world.kube.patch(
        names.TEMPLATE_BUILDS, world.namespace, build, {"status": status}, subresource="status"
    )
    return build
