"""Templates and builds as E2B names and describes them. Pure."""

from collections.abc import Sequence

from sandfleet.envd.pod import ENVD_VERSION
from sandfleet.kube import Json
from sandfleet.messages.templates import BuildInfo, BuildStatusReply, TagInfo, TemplateInfo


def reference_in(text: str, owner: str) -> str:
    """Our `name[:tag]` for E2B's `[<team>/]<name>[:<tag>]`, in which case does not matter."""
    return text.removeprefix(f"{owner}/").lower()


def names(name: str, owner: str) -> list[str]:
    return [f"{owner}/{name}"]


def registered(build: BuildInfo, owner: str) -> Json:
    return {
        "templateID": build.template,
        "buildID": build.id,
        "public": False,
        "names": names(build.template, owner),
        "aliases": [build.template],
        "tags": build.tags,
    }


def status(reply: BuildStatusReply) -> Json:
    build = reply.build
    view = {
        "templateID": build.template,
        "buildID": build.id,
        "status": build.state,
        "logs": [],
        "logEntries": [entry.plain() for entry in reply.logs],
    }
    if build.state != "error":
        return view
    step = {"step": build.step} if build.step else {}
    return view | {"reason": {"message": build.message or "the build failed", **step}}


def listed(template: TemplateInfo, owner: str) -> Json:
    build = template.build
    return _template(template, owner, build) | {
        "aliases": [template.name],
        "buildID": build.id if build else "",
        **_sizes(build),
    }


def detail(template: TemplateInfo, owner: str, latest: BuildInfo | None, default: BuildInfo | None) -> Json:
    """`latest` was last given the default tag, and `default` is what a create with no tag gets."""
    view = _template(template, owner, latest or template.build)
    return view | {"defaultBuild": _build(default)} if default else view


def listed_build(build: BuildInfo, tags: Sequence[TagInfo]) -> Json:
    return _build(build) | {"tags": [each.tag for each in tags if each.ready_build == build.id]}


def usable_tags(tags: Sequence[TagInfo]) -> list[Json]:
    """Harbor takes a listed tag for one that it can create from."""
    return [
        {"tag": each.tag, "buildID": each.ready_build, "createdAt": each.assigned_at.isoformat()}
        for each in tags
        if each.ready_build
    ]


def _template(template: TemplateInfo, owner: str, build: BuildInfo | None) -> Json:
    return {
        "templateID": template.name,
        "names": [template.name] if template.is_pool else names(template.name, owner),
        "public": template.is_pool,
        "isDefault": template.is_pool,
        "createdAt": template.created_at.isoformat(),
        "updatedAt": template.updated_at.isoformat(),
        "buildCount": template.build_count,
        "buildStatus": build.state if build else "waiting",
        # The SDKs require these, and we keep none of them.
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,
    }


def _build(build: BuildInfo) -> Json:
    return {
        "buildID": build.id,
        "status": build.state,
        "createdAt": build.created_at.isoformat(),
        "updatedAt": build.updated_at.isoformat(),
        **({"finishedAt": build.finished_at.isoformat()} if build.finished_at else {}),
        **_sizes(build),
    }


def _sizes(build: BuildInfo | None) -> Json:
    return {
        "cpuCount": build.cpu_count if build else 0,
        "memoryMB": build.memory_mb if build else 0,
        "diskSizeMB": build.disk_mb if build else 0,
        "envdVersion": ENVD_VERSION,
    }
