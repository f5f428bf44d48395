"""Decides which headers a sandbox gets, and fills them with its owner's secrets.

Others than the owner can write a Sandbox or a Checkpoint. So the hosts and headers that an owner asked for
are signed, for that one sandbox, and no others are filled.
"""

import hmac
from dataclasses import dataclass

from sandfleet.claimer.model.request import Inheritance
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.secrets.store import SecretSet, SecretStore
from sandfleet.claimer.secrets.values import Filled, Headers, fill, seal_literal
from sandfleet.claimer.state.owners import Owners
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.network import NetworkRules
from sandfleet.messages.placeholders import check_placeholders, literals_in, with_values
from sandfleet.messages.secrets import SealRequest
from sandfleet.resources.keys.sealing import Cipher
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.sandboxes.network_rules import Signatures, read_signatures, signed_text, stored_form
from sandfleet.runtime.telemetry.event_stream import Events

# Keys of a stamp. That of a missing object is left out, since a lower version would pass for an older one.
SECRETS_VERSION, OWNER_VERSION = "secrets", "owner"
# In place of `SECRETS_VERSION`. A late push lacks it, and so cannot bring a deleted SecretSet back.
NO_SECRETS = "no-secrets"
NOT_SIGNED = "were changed outside Sandfleet, or the owner's key has been deleted since they were set"


@dataclass(eq=False)
class SecretHeaders:
    """Rules without headers cost nothing here. With headers, each method may raise `KubeError`."""

    store: SecretStore
    owners: Owners
    keys: Keyring
    events: Events

    def __post_init__(self) -> None:
        self._reported: dict[str, list[str]] = {}

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if old and not (new and new.id == old.id):
            self._reported.pop(old.id, None)

    async def sealed(self, owner: str, rules: NetworkRules) -> NetworkRules:
        """With placeholders for its literal values."""
        if not (literals := literals_in(rules)):
            return rules
        SealRequest.check({"values": literals})
        cipher = await self.store.cipher(await self.store.ensure(owner), owner)
        return with_values(rules, {value: seal_literal(cipher, value) for value in literals})

    async def check(self, owner: str, rules: NetworkRules | None, source: Inheritance | None = None) -> None:
        """Raises `invalid` unless every header can be set, by all that any replica has answered so far."""
        if not (rules and rules.has_headers):
            return
        self.owners.policy(owner).check_admitted(owner)
        check_placeholders(rules)
        found = await self.store.live(owner)
        cipher = await self.store.cipher(found, owner) if found else None
        _check_inheritance(cipher, rules, source)
        if problems := fill(rules, found.by_reference if found else {}, cipher).problems:
            advice = ". It is the snapshot's or source's: give network rules of your own" if source else ""
            raise SandfleetError(Code.INVALID, f"network.rules: {problems[0]}{advice}")

    async def signed(
        self, owner: str, rules: NetworkRules, sandbox_id: str, lock: str, source: Inheritance | None = None
    ) -> str:
        """The rules as the sandbox with this lock is to store them."""
        if not rules.has_headers:
            return stored_form(rules)
        check_placeholders(rules)
        found = await self.store.cached(owner) or await self.store.ensure(owner)
        cipher, text = await self.store.cipher(found, owner), signed_text(rules, sandbox_id)
        _check_inheritance(cipher, rules, source)
        return stored_form(rules, Signatures(cipher.sign(text), self.keys.sign_like(lock, text)))

    async def headers(self, sandbox: CachedSandbox, *, live: bool) -> tuple[Headers, dict[str, int]]:
        """With the versions that they were made from. One that cannot be filled is left out, and reported."""
        rules = sandbox.network
        if not (sandbox.holder and rules and rules.has_headers):
            return {}, {}
        owner = sandbox.holder.claim.owner
        if live:
            await self.owners.confirm(owner)
        found = await (self.store.live if live else self.store.cached)(owner)
        stamp = {NO_SECRETS: 1}
        try:
            filled = await self._fill(sandbox, owner, rules, found)
            if found:
                stamp = {SECRETS_VERSION: found.version}
        except SandfleetError as error:  # Its other rules must still come into force.
            filled = Filled(problems=[error.message])
        if version := self.owners.version(owner):
            stamp[OWNER_VERSION] = version
        self._report(sandbox, filled.problems)
        return filled.headers, stamp

    async def _fill(
        self, sandbox: CachedSandbox, owner: str, rules: NetworkRules, found: SecretSet | None
    ) -> Filled:
        cipher = await self.store.cipher(found, owner) if found else None
        self.owners.policy(owner).check_admitted(owner)
        if not (found and _is_signed(cipher, rules, sandbox.id, sandbox.stored_rules)):
            return Filled(problems=[f"its headers {NOT_SIGNED}"])
        return fill(rules, found.by_reference, cipher)

    def _report(self, sandbox: CachedSandbox, problems: list[str]) -> None:
        if problems and problems != self._reported.get(sandbox.id):
            more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
            message = f"{sandbox.key.name} goes without a header: {problems[0]}{more}"
            self.events.emit("header_dropped", message, **sandbox.about())
        if problems:
            self._reported[sandbox.id] = problems
        else:
            self._reported.pop(sandbox.id, None)


def _is_signed(cipher: Cipher | None, rules: NetworkRules, sandbox_id: str, stored: str | None) -> bool:
    given = read_signatures(stored).by_owner_key.encode()
    return cipher is not None and hmac.compare_digest(
        cipher.sign(signed_text(rules, sandbox_id)).encode(), given
    )


def _check_inheritance(cipher: Cipher | None, rules: NetworkRules, source: Inheritance | None) -> None:
    if source and not _is_signed(cipher, rules, source.sandbox_id, source.stored_rules):
        message = f"network.rules: the snapshot's or source's headers {NOT_SIGNED}: give rules of your own"
        raise SandfleetError(Code.INVALID, message)
