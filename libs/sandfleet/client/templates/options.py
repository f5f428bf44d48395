"""The options of a build, for both clients and the command."""

import os
from collections.abc import Sequence
from typing import Annotated, TypedDict

from sandfleet.client.options import Pairs, Switch, Text
from sandfleet.client.templates.steps import TemplateStep

LocalPath = str | os.PathLike[str] | None


class TemplateOptions(TypedDict, total=False):
    image: Annotated[Text, "Build on this image. With a Dockerfile, it stands in for that of FROM."]
    from_template: Annotated[Text, "Build on this template or pool, in place of an image."]
    build_args: Annotated[Pairs, "Values for the Dockerfile's ARGs. The build's log shows them."]
    tags: Annotated[list[str] | None, "Tags for the build. With none here or in the name, 'default'."]
    cpu_count: Annotated[int | None, "The CPUs of each sandbox: 1, or an even number. By default 2."]
    memory_mb: Annotated[int | None, "The memory of each sandbox, in MiB. By default 1024."]
    start_command: Annotated[
        Text, "Start this in each sandbox. By default a Dockerfile's ENTRYPOINT and CMD."
    ]
    ready_command: Annotated[Text, "A sandbox is ready once this succeeds in it."]
    force: Annotated[Switch, "Run every step, even if its result is cached."]
    id: Annotated[Text, "The build's id, a UUID, which makes it safe to repeat. Random by default."]
    namespace: Annotated[Text, "Where the template and its sandboxes are. By default 'default'."]


class BuildOptions(TemplateOptions, total=False):
    dockerfile: Annotated[LocalPath, "Build from the Dockerfile at this path, or in this folder."]
    steps: Annotated[
        Sequence[TemplateStep] | None, "Run, Copy, Env, Workdir and User steps, after any Dockerfile's."
    ]
    context: Annotated[
        LocalPath, "The folder to copy from. By default the Dockerfile's, else the current one."
    ]
    registry: Annotated[Pairs, "The username and password for the image's registry."]
