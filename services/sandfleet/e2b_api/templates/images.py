"""A create whose metadata names an image, which gets a template of that image."""

import asyncio
import hashlib
import uuid
from dataclasses import dataclass
from typing import Self

from sandfleet.e2b_api.bodies import NewSandbox
from sandfleet.e2b_api.caller import Caller
from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.e2b_api.templates.catalog import Catalog
from sandfleet.messages.labels import quoted
from sandfleet.messages.templates import DEFAULT_CPU_COUNT, DEFAULT_MEMORY_MB

# What the SDKs send when their caller names none.
DEFAULT_TEMPLATE = "base"
POLL_SECONDS = 0.2


@dataclass(frozen=True, kw_only=True)
class ImageTemplate:
    """A template with no steps, which is named after all that it holds."""

    key: str
    image: str
    cpu_count: int
    memory_mb: int

    @classmethod
    def asked_by(cls, new: NewSandbox, key: str | None) -> Self | None:
        if not key or key not in new.metadata:
            return None
        if new.template_id != DEFAULT_TEMPLATE:
            raise unsupported(f"the metadata key {quoted(key)} with a template", "that key names an image")
        if not new.metadata[key]:
            raise ApiError(400, f"metadata: {quoted(key)} must name an image")
        return cls(
            key=key,
            image=new.metadata[key],
            cpu_count=new.cpu_count or DEFAULT_CPU_COUNT,
            memory_mb=new.memory_mb or DEFAULT_MEMORY_MB,
        )

    @property
    def name(self) -> str:
        content = f"{self.image} {self.cpu_count} {self.memory_mb}".encode(errors="surrogatepass")
        return f"image-{hashlib.sha256(content).hexdigest()[:24]}"

    async def build(self, caller: Caller, seconds: float) -> None:
        """Creates that come at once, on any replica, derive one id and so wait for one build."""
        catalog = Catalog(caller)
        template = await catalog.find(self.name, ready=False)
        build = template.build if template else None
        if not build or build.state == "error":
            seed = f"{caller.client.owner}/{caller.namespace}/{self.name}/{build.id if build else ''}"
            build = await catalog.register(
                id=str(uuid.uuid5(uuid.NAMESPACE_URL, seed)),
                template=self.name,
                cpuCount=self.cpu_count,
                memoryMB=self.memory_mb,
            )
        if build.state == "waiting":
            build = await catalog.start(build=build.id, fromImage=self.image)
        what = f"the image {quoted(self.image)} of the metadata key {quoted(self.key)}"
        try:
            async with asyncio.timeout(seconds):
                while build.state not in ("ready", "error"):
                    await asyncio.sleep(POLL_SECONDS)
                    build = await catalog.build(build.id)
        except TimeoutError:
            raise ApiError(504, f"{what} has not started yet. Its build goes on, so create again") from None
        if build.state == "error":
            raise ApiError(400, f"{what} cannot be used: {build.message}")
