"""The keys of a create's metadata with which code that was written for OpenKruise Agents steers its claim."""

from sandfleet.client.options import ClaimOptions
from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.messages.labels import quoted

PREFIX = "e2b.agents.kruise.io/"
# The create holds its connection for that long.
MAX_WAIT_SECONDS = 600


def with_kruise_options(options: ClaimOptions, metadata: dict[str, str]) -> ClaimOptions:
    """Each key under the prefix is honoured or refused."""
    options, mount = options.copy(), {}
    for key, value in metadata.items():
        if not key.lower().startswith(PREFIX):
            continue
        match key.removeprefix(PREFIX):
            case "image":
                options["image"] = value
            case "claim-timeout-seconds":
                options["timeout_seconds"] = _seconds(key, value) or options["timeout_seconds"]
            case "wait-ready-timeout-seconds":
                options["wait_ready_timeout_seconds"] = _seconds(key, value) or None
            case "create-on-no-stock":
                options["create_on_no_stock"] = _flag(key, value)
            case "reserve-failed-sandbox":
                options["reserve_failed_sandbox"] = _flag(key, value)
            case "skip-init-runtime":
                options["skip_init_runtime"] = _flag(key, value)
            case "csi-volume-name":
                mount["pvName"] = value
            case "csi-mount-point":
                mount["mountPath"] = value
            case _:
                raise unsupported(f"the metadata key {quoted(key)}")
    if len(mount) == 1:
        raise ApiError(400, f"metadata: give both {PREFIX}csi-volume-name and {PREFIX}csi-mount-point")
    if mount:
        options["dynamic_volumes_mount"] = [*(options.get("dynamic_volumes_mount") or ()), mount]
    return options


def _seconds(key: str, value: str) -> int:
    """0 asks for the default."""
    if not (value.isdecimal() and len(value) < 9 and int(value) <= MAX_WAIT_SECONDS):
        raise ApiError(400, f"metadata: {key} must be a whole number from 0 to {MAX_WAIT_SECONDS}")
    return int(value)


def _flag(key: str, value: str) -> bool:
    if value not in ("true", "false"):
        raise ApiError(400, f"metadata: {key} must be true or false")
    return value == "true"
