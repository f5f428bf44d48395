"""Continue tokens. One holds only a place in an order, so any replica can go on from it, at any time."""

import base64
import zlib
from typing import Annotated, NamedTuple

import orjson
from pydantic import Field, TypeAdapter

from sandfleet.inventory.query import Cursor, Position
from sandfleet.search.options import MAX_NUMBER, Options, number
from sandfleet.search.status import BadRequest, quoted

_Key = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_Integer = Annotated[int, Field(ge=0, lt=1 << 63)]
_Count = Annotated[int, Field(ge=0, le=MAX_NUMBER)]
_Version = Annotated[str, Field(pattern=r"^[0-9]{1,64}$")]
_Position = tuple[_Key, _Key, _Key, _Key, _Integer, _Integer]
_Token = tuple[int, _Position, _Count, _Count] | tuple[int, _Position, _Count, _Count, _Version]
_TOKEN: TypeAdapter[_Token] = TypeAdapter(_Token, config={"defer_build": True})


class Progress(NamedTuple):
    cursor: Cursor
    served: int = 0
    """Objects on earlier pages, which count towards the limit label."""
    version: str = ""
    """The first page's, so that a watch from any page's replays what changed meanwhile."""


def progress_of(options: Options, subject: str) -> Progress:
    """`subject` names what is listed."""
    if not options.token:
        return Progress(Cursor(skip=options.offset))
    if options.token.isdecimal():
        return Progress(Cursor(skip=number("continue", options.token)))
    try:
        stamp, after, skip, served, *version = _TOKEN.validate_json(
            base64.urlsafe_b64decode(options.token + "==")
        )
    except ValueError:
        raise BadRequest(f"continue: {quoted(options.token)} is neither a token nor an offset") from None
    if stamp != _stamp(options, subject):
        raise BadRequest("continue: this token is for another resource or another order")
    return Progress(Cursor(Position(*after), skip), served, *version)


def token_for(progress: Progress, options: Options, subject: str) -> str:
    after, skip = progress.cursor
    assert after, "a page that is not the last has read a row"
    version = [progress.version] if progress.version else []
    token = orjson.dumps([_stamp(options, subject), tuple(after), skip, progress.served, *version])
    return base64.urlsafe_b64encode(token).decode().rstrip("=")


def _stamp(options: Options, subject: str) -> int:
    return zlib.crc32(orjson.dumps([subject, [tuple(key) for key in options.order]]))
