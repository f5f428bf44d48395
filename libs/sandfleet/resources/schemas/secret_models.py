"""The fields of SecretSet."""

from pydantic import Field

from sandfleet.messages.base import Model
from sandfleet.messages.subjects import IDENTIFIER_PATTERN


class StoredSecret(Model):
    id: str
    """It begins with sec_."""
    name: str
    """Unique in this set."""
    version: int
    """How many values it has had. Only the last is kept."""
    sealed: str
    """The value, encrypted with the owner's key."""
    reference: str
    """What follows e2b.secrets. in its placeholder: its name, or a random text."""
    notes: dict[str, str] = Field(default_factory=dict)
    """The metadata that its owner gave."""
    created_at: str
    """When it was created."""
    updated_at: str
    """When it got its value."""
    requests: list[str] = Field(default_factory=list)
    """Hashes of the ids of its latest updates, by which a repeat is known."""


class SecretSetSpec(Model):
    """One owner's secrets, encrypted. The claimer writes it: use `sandfleet secrets`."""

    owner: str = Field(pattern=IDENTIFIER_PATTERN)
    """Whose they are."""
    key: str
    """The id of one of the sealing keys, a dot, and the owner's key encrypted with that."""
    secrets: list[StoredSecret] = Field(default_factory=list)
    """In order of name."""
