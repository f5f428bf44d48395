"""The files in the state directory, which outlast a restart of the proxy beside a running operator."""

import os
from pathlib import Path

import orjson
from pydantic import ValidationError

from sandfleet.messages.shards import Report
from sandfleet.runtime.telemetry.health import StartError


class StateDirectory:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._report = path / "spec.json"

    def load(self) -> Report | None:
        """Starting afresh after damage could show the operator a second slice, so that is an error."""
        try:
            return Report.model_validate_json(self._report.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:
            raise StartError(
                f"{self._report} is damaged: delete the pod, or stop the operator and remove the file"
            ) from None

    def save(self, report: Report) -> None:
        self._replace(self._report, report.encode())

    def write_kubeconfig(self, server: str, namespace: str) -> None:
        name = "shard-proxy"
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": {"server": server}}],
            "users": [{"name": name, "user": {}}],
            "contexts": [{"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}}],
        }
        self._replace(self._path / "kubeconfig", orjson.dumps(config, option=orjson.OPT_INDENT_2))

    def _replace(self, path: Path, content: bytes) -> None:
        self._path.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.new")
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())  # An emptyDir outlasts a crash of its node.
        draft.chmod(0o644)  # The operator may be another user, and neither file holds a secret.
        draft.replace(path)
