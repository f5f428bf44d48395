"""Changing a Pod's images in place, and telling when that is done. Pure."""

from collections.abc import Mapping
from functools import lru_cache

from pydantic import Field, ValidationError

from sandfleet.kube import Json
from sandfleet.messages.base import Model
from sandfleet.resources import names
from sandfleet.resources.sandboxes.templates import containers_of, digest

MAX_SHARED_CHARS = 4096


class Replaced(Model):
    container_id: str
    image: str


class Applied(Model):
    """Kept on the Pod, because an admission webhook may have added containers or rewritten their images."""

    images: dict[str, str]
    """By container."""
    rest: str | None = None
    """A digest of the template without its images."""
    replaced: dict[str, Replaced] = Field(default_factory=dict)
    """The containers that must make way. An image's digest would not show a change of tag alone."""

    @classmethod
    def of(cls, pod: Json, rest: str | None) -> "Applied":
        return cls(
            images={str(c.get("name")): str(c.get("image", "")) for c in containers_of(pod)}, rest=rest
        )

    @classmethod
    def read(cls, pod: Json) -> "Applied":
        try:
            text = pod["metadata"]["annotations"][names.APPLIED_ANNOTATION]
            return _shared(text) if len(text) <= MAX_SHARED_CHARS else cls.model_validate_json(text)
        except (KeyError, ValidationError):
            return cls.of(pod, None)

    def annotation(self) -> dict[str, str]:
        return {names.APPLIED_ANNOTATION: self.model_dump_json(exclude_defaults=True)}

    def in_place_of(self, wanted: Mapping[str, str]) -> list[str]:
        """In the order of `wanted`. A container that the Pod lacks cannot change, so it counts as done."""
        return [self.images.get(name, image) for name, image in wanted.items()]

    def is_under_way(self, container_ids: Mapping[str, str]) -> bool:
        return any(container_ids.get(name, "") == old.container_id for name, old in self.replaced.items())


@lru_cache(maxsize=256)
def _shared(text: str) -> Applied:
    """The Pods of a pool have the same, so it may not be changed."""
    return Applied.model_validate_json(text)


def digest_without_images(template: object) -> str | None:
    if not isinstance(template, dict) or not (containers := containers_of(template)):
        return None
    blanked = [container | {"image": ""} for container in containers]
    try:
        return digest(template | {"spec": template["spec"] | {"containers": blanked}})
    except TypeError:  # Nested too deeply, which the Sandbox's status will say.
        return None


def image_patch(applied: Applied, container_ids: Mapping[str, str], wanted: Mapping[str, str]) -> Json:
    """A strategic merge patch for the Pod."""
    images, replaced = {name: wanted.get(name, image) for name, image in applied.images.items()}, {}
    for name, image in images.items():
        container_id, old = container_ids.get(name, ""), applied.replaced.get(name)
        if old is None or old.container_id != container_id:
            old = Replaced(container_id=container_id, image=applied.images[name])
        # Going back to the image that a container still has need not restart it.
        if old.image != image:
            replaced[name] = old
    changed = [
        {"name": name, "image": image} for name, image in images.items() if image != applied.images[name]
    ]
    now_applied = Applied(images=images, rest=applied.rest, replaced=replaced)
    return {"metadata": {"annotations": now_applied.annotation()}, "spec": {"containers": changed}}
