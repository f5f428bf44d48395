"""Why a save or a restore cannot go on."""


class Refusal(Exception):
    """Its message is for the caller."""


def damaged(reason: str) -> Refusal:
    return Refusal(f"the snapshot is damaged: {reason}")


def at_path(action: str, path: str, error: OSError) -> Refusal:
    return Refusal(f"cannot {action} {shown(path)}: {error.strerror or error}")


def shown(path: str) -> str:
    """Short enough to leave room in a message for the cause."""
    return repr(path if len(path) <= 200 else f"{path[:80]}...{path[-120:]}")
