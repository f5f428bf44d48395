"""The requests and replies of the verbs upload-status and upload-part, which bring files to builds."""

import base64
import binascii
import re
from typing import Annotated, ClassVar, Self

from pydantic import AfterValidator, Field, PrivateAttr, model_validator

from sandfleet.messages.labels import quoted
from sandfleet.messages.replies import Reply
from sandfleet.messages.requests import Identifier, Request

# In base64, a part still fits into the 1 MiB that NATS allows by default.
PART_BYTES = 512 << 10
HASH_PATTERN = r"^[0-9a-f]{64}$"


def part_count(size_bytes: int) -> int:
    return -(-size_bytes // PART_BYTES)


def _hash(text: str) -> str:
    if not re.fullmatch(HASH_PATTERN, text):
        raise ValueError(f"{quoted(text)} must be 64 lower-case hexadecimal digits")
    return text


UploadHash = Annotated[str, AfterValidator(_hash), Field(json_schema_extra={"pattern": HASH_PATTERN})]


class UploadStatusRequest(Request):
    """Asks whether the owner has a complete upload. That counts as a use of it."""

    hash: UploadHash


class UploadStatusReply(Reply):
    present: bool
    size_bytes: int | None = None


class UploadPartRequest(Request):
    """Stores one part of a tar archive, which may be gzipped. Parts may come in any order, and again."""

    max_bytes: ClassVar[int] = 768 << 10

    hash: UploadHash
    """The name by which a COPY step asks for the archive. It is the caller's choice, and is not checked."""
    id: Identifier
    """Chosen by the caller, anew for each archive that it sends."""
    size_bytes: int = Field(ge=1, le=1 << 50)
    """Of the whole archive."""
    number: int = Field(ge=0)
    """The first part is 0."""
    data: str = Field(repr=False, json_schema_extra={"contentEncoding": "base64"})
    """In base64. Each part but the last has 512 KiB."""

    _content: bytes = PrivateAttr()

    @property
    def content(self) -> bytes:
        return self._content

    @model_validator(mode="after")
    def _fills_its_place(self) -> Self:
        if self.number >= (count := part_count(self.size_bytes)):
            raise ValueError(f"number: {self.size_bytes} bytes have only the parts 0 to {count - 1}")
        try:
            self._content = binascii.a2b_base64(self.data, strict_mode=True)
        except ValueError:
            raise ValueError("data: not base64") from None
        if len(self._content) != (expected := min(PART_BYTES, self.size_bytes - self.number * PART_BYTES)):
            raise ValueError(f"data: part {self.number} must have {expected} bytes, not {len(self._content)}")
        return self

    @classmethod
    def carrying(cls, content: bytes, **fields: object) -> Self:
        return cls.check({**fields, "data": base64.b64encode(content).decode()})


class UploadPartReply(Reply):
    complete: bool
    """Whether every part is stored. The archive has then replaced any earlier one with its hash."""
