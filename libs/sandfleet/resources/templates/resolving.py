"""Which build a reference stands for. Pure."""

from collections.abc import Collection, Iterable
from typing import TypeVar

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.templates import DEFAULT_TAG, Reference
from sandfleet.resources.templates.objects import BuildPhase, BuildSummary

B = TypeVar("B", bound=BuildSummary)


def last_given(tag: str, builds: Iterable[B]) -> B | None:
    """Returns the build that got the tag last, in whatever phase."""
    holders = (build for build in builds if tag in build.tags)
    return max(holders, key=lambda build: (build.tags[tag], build.id), default=None)


def resolve(reference: Reference, builds: Iterable[B]) -> B | None:
    """Returns the ready build, which has a pool. `builds` are those of the reference's template."""
    return _named(reference, (build for build in builds if build.is_ready))


def not_resolved(reference: Reference, builds: Collection[BuildSummary]) -> SandfleetError:
    """Says why `resolve` found nothing. Frameworks look for the words "does not exist"."""
    if not builds:
        why = ""
    elif (build := _named(reference, builds)) is None:
        why = ": it has no such build" if reference.build else f": no build has the tag {_tag(reference)}"
    else:
        why = f": its build {build.id} {'failed' if build.phase == BuildPhase.ERROR else 'is not ready'}"
    return SandfleetError(Code.NOT_FOUND, f"template {reference} does not exist{why}")


def _named(reference: Reference, builds: Iterable[B]) -> B | None:
    if reference.build:
        return next((build for build in builds if build.id == reference.build), None)
    return last_given(_tag(reference), builds)


def _tag(reference: Reference) -> str:
    return reference.tag or DEFAULT_TAG
