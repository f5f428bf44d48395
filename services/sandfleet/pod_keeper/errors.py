from sandfleet.kube import KubeError


class Blocked(KubeError):
    """The Pod cannot be made yet. The Sandbox says why, and the key is retried."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class VolumeLost(Exception):
    """A volume that may have held data is gone."""
