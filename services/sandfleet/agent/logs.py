"""JSON logs with the same keys as the services', and nothing that a caller sent."""

import json
import logging
import sys
import traceback
from datetime import UTC, datetime

from aiohttp.http import HttpProcessingError
from aiohttp.web import RequestPayloadError


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "event": record.getMessage(),
            "level": record.levelname.lower(),
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(),
            "service": "agent",
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's text may quote a token or a variable, so only its kind and place are kept.
            frames = "".join(traceback.format_tb(error.__traceback__))
            line["exception"] = f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
        return json.dumps(line)


def _is_our_fault(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], RequestPayloadError | HttpProcessingError))


def configure_logs() -> None:
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(_Formatter())
    handler.addFilter(_is_our_fault)  # A malformed request has had its 400.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("sandfleet").setLevel(logging.INFO)


def log_event(event: str, level: int = logging.INFO, **fields: object) -> None:
    logging.getLogger(__name__).log(level, event, extra={"fields": fields})
