"""JSON logs with the same keys as the services'."""

import json
import time
import traceback


def log_event(event: str, level: str = "info", error: BaseException | None = None, **fields: object) -> None:
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    line = {"event": event, "level": level, "time": now, "service": "firewall", **fields}
    if error:
        # An exception's text may quote a secret, so only its kind and place are kept.
        frames = "".join(traceback.format_tb(error.__traceback__))
        line["exception"] = f"Traceback (most recent call last):\n{frames}{type(error).__name__}"
    print(json.dumps(line), flush=True)
