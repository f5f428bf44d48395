"""Notes what is done to an owner's secrets, by their names alone."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from sandfleet.claimer.model.audit_entries import act_entry
from sandfleet.claimer.model.audit_trail import NotedAct, Trail, noted, read_trail, with_trail
from sandfleet.kube import Json
from sandfleet.messages.actors import Actor
from sandfleet.messages.event_types import Act
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.schemas.secret_models import StoredSecret
from sandfleet.runtime.audit.log import AuditLog, Entry

Secrets = Mapping[str, StoredSecret]


@dataclass(frozen=True)
class SecretAudit:
    log: AuditLog
    add: Callable[[Entry], None]
    keys: Keyring
    now: Callable[[], float]

    def noting(
        self,
        patch: Json,
        owner: str,
        uid: str,
        signed: str | None,
        change: tuple[Secrets, Secrets],
        actor: Actor,
    ) -> Json:
        """The patch of a SecretSet, with a note of how its secrets differ before and after."""
        trail = read_trail(signed, self.keys, uid) or Trail()
        unstored = [act for act in trail.acts if not self.log.has_stored(_entry(owner, act).subject)]
        new = [noted(act, actor, what, self.now()) for act, what in _differences(*change)]
        return with_trail(patch, trail.keeping([*unstored, *new]), self.keys, self.keys.key_ids[0], uid)

    def store_trail(self, owner: str, uid: str, signed: str | None) -> None:
        for act in (read_trail(signed, self.keys, uid) or Trail()).acts:
            self.add(_entry(owner, act))


def _entry(owner: str, act: NotedAct) -> Entry:
    return act_entry(act, "", {"owner": owner})


def _differences(before: Secrets, after: Secrets) -> Iterator[tuple[Act, str]]:
    for name in sorted(before.keys() | after.keys()):
        if name not in after:
            yield Act.SECRET_DELETED, f"deleted the secret {name}"
        elif name not in before:
            yield Act.SECRET_CREATED, f"created the secret {name}"
        elif before[name] != after[name]:
            yield Act.SECRET_UPDATED, f"stored version {after[name].version} of the secret {name}"
