"""The requests and replies of the verbs about secrets. No reply and no error holds a value."""

import re
from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, ConfigDict, Field

from sandfleet.messages.base import Model
from sandfleet.messages.network import MAX_HEADER_VALUE_CHARS, MAX_HEADERS, MAX_HOSTS, is_header_value
from sandfleet.messages.replies import Reply
from sandfleet.messages.requests import Identifier, Request

ID_PREFIX = "sec_"
RANDOMIZED_PREFIX = "v2."
# Its placeholder is a third longer, and must fit into a header.
MAX_SEALED_CHARS = 6000
MAX_METADATA_ENTRIES = 32
MAX_METADATA_KEY_BYTES = 128
MAX_METADATA_VALUE_BYTES = 1024
MAX_METADATA_BYTES = 8192
MAX_PER_PAGE = 100
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


def is_secret_reference(text: str) -> bool:
    """Whether this may be the id or the name of a secret."""
    return _NAME.fullmatch(text.strip()) is not None


def _reference(text: str) -> str:
    # Not quoted: a caller who swaps two arguments has put the value here.
    if not is_secret_reference(text):
        raise ValueError("must be 1-128 of A-Z, a-z, 0-9 and _.-, and not begin with . or -")
    return text.strip().lower()


def _name(name: str) -> str:
    if name.startswith((ID_PREFIX, RANDOMIZED_PREFIX)):
        raise ValueError(f"must not begin with {ID_PREFIX} or {RANDOMIZED_PREFIX}, which are reserved")
    return name


def _value(text: str) -> str:
    value = text.removeprefix("\ufeff").strip()
    if not value:
        raise ValueError("is empty")
    if len(value) > MAX_HEADER_VALUE_CHARS:
        raise ValueError(f"has {len(value)} characters, and the limit is {MAX_HEADER_VALUE_CHARS}")
    if not is_header_value(value):
        raise ValueError("must be one line of printable ASCII, since it is sent in a header")
    return value


def _sealable(value: str) -> str:
    if len(value) > MAX_SEALED_CHARS:
        raise ValueError(f"a header's value of over {MAX_SEALED_CHARS} characters must be a stored secret")
    return value


def _metadata(metadata: dict[str, str]) -> dict[str, str]:
    try:
        sizes = [(len(key.encode()), len(value.encode())) for key, value in metadata.items()]
    except UnicodeError:
        raise ValueError("must be valid Unicode") from None
    if any(not 0 < key <= MAX_METADATA_KEY_BYTES or value > MAX_METADATA_VALUE_BYTES for key, value in sizes):
        raise ValueError(
            f"a key may have 1-{MAX_METADATA_KEY_BYTES} bytes, and a value {MAX_METADATA_VALUE_BYTES}"
        )
    if sum(map(sum, sizes)) > MAX_METADATA_BYTES:
        raise ValueError(f"may have {MAX_METADATA_BYTES} bytes in all")
    return metadata


Reference = Annotated[str, AfterValidator(_reference)]
Value = Annotated[str, AfterValidator(_value)]
Metadata = Annotated[dict[str, str], Field(max_length=MAX_METADATA_ENTRIES), AfterValidator(_metadata)]


class _WithValues(Request):
    model_config = ConfigDict(hide_input_in_errors=True)


class CreateSecretRequest(_WithValues):
    """Stores a new secret."""

    name: Annotated[Reference, AfterValidator(_name)]
    """Unique among the owner's secrets. It is stored in lower case."""
    value: Value = Field(repr=False)
    """One line of printable ASCII. White space around it is dropped."""
    metadata: Metadata = Field(default_factory=dict)
    """The owner's own notes, which are not secret."""
    randomized_placeholder: bool = False
    """Give it a placeholder that cannot be guessed. Its name then stands for nothing in a header."""
    request_id: Identifier | None = None
    """Chosen by the caller. A repeat with it changes nothing, and succeeds."""


class UpdateSecretRequest(_WithValues):
    """Gives a secret a new value, as its next version."""

    secret: Reference
    """Its id or name."""
    value: Value = Field(repr=False)
    metadata: Metadata | None = None
    """Replaces the stored metadata. By default that stays."""
    request_id: Identifier | None = None
    """Chosen by the caller. A repeat with it changes nothing, and succeeds."""


class SecretRequest(Request):
    """Names one of the owner's secrets."""

    secret: Reference
    """Its id or name."""


class SecretsRequest(Request):
    """Asks for one page of the owner's secrets, in order of name."""

    limit: int = Field(default=MAX_PER_PAGE, ge=1, le=MAX_PER_PAGE)
    page_token: str = Field(default="", max_length=128)


class SealRequest(_WithValues):
    """Turns headers' values into placeholders that only this owner can use. The values are not stored."""

    values: list[Annotated[Value, AfterValidator(_sealable)]] = Field(
        min_length=1, max_length=MAX_HOSTS * MAX_HEADERS, repr=False
    )


class SecretInfo(Model):
    """A secret, without its value."""

    id: str
    name: str
    version: int
    """1 at first, and one more for each new value."""
    placeholder: str
    """What stands for it in a header of a sandbox's network rules."""
    randomized_placeholder: bool
    metadata: dict[str, str]
    created_at: datetime
    updated_at: datetime


class SecretReply(Reply):
    secret: SecretInfo


class SecretsReply(Reply):
    secrets: list[SecretInfo]
    next_page_token: str | None = None


class SealReply(Reply):
    placeholders: list[str]
    """One for each value, in order. The same value always gets the same one."""


SECRET_VERBS: dict[str, tuple[type[Request], type[Reply]]] = {
    "create-secret": (CreateSecretRequest, SecretReply),
    "update-secret": (UpdateSecretRequest, SecretReply),
    "secret": (SecretRequest, SecretReply),
    "secrets": (SecretsRequest, SecretsReply),
    "delete-secret": (SecretRequest, SecretReply),
    "seal": (SealRequest, SealReply),
}
