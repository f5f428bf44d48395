"""The user's own kubeconfig files, merged as kubectl merges them."""

import base64
import os
from dataclasses import dataclass
from pathlib import Path

from sandfleet.kube.errors import CredentialsError
from sandfleet.kube.resource import Json
from sandfleet.kube.yaml_reading import YamlError, is_true, read_yaml
from sandfleet.messages.labels import quoted


@dataclass(frozen=True, repr=False)
class Entry:
    """A context, a cluster or a user."""

    fields: Json
    directory: Path
    """That of its file, from which its relative paths start."""

    def text(self, name: str) -> str | None:
        value = self.fields.get(name)
        return None if value in (None, "") else str(value)

    def is_set(self, name: str) -> bool:
        return is_true(self.fields.get(name))

    def content(self, name: str) -> bytes | None:
        """Of `<name>-data`, or else of the file that `<name>` names."""
        if data := self.text(f"{name}-data"):
            try:
                return base64.b64decode(data)
            except ValueError:
                raise CredentialsError(f"{name}-data is not base64") from None
        return self.file(name)

    def file(self, name: str) -> bytes | None:
        path = self.text(name)
        try:
            return (self.directory / path).read_bytes() if path else None
        except OSError as error:  # Without the path, in case a key was pasted there.
            raise CredentialsError(f"cannot read the file that {name} names: {error.strerror}") from None


class Kubeconfig:
    """Every failure is a `CredentialsError` that quotes no credential."""

    def __init__(self, paths: str) -> None:
        self._files: dict[Path, Json] = {}
        for path in (Path(part).expanduser().absolute() for part in paths.split(os.pathsep) if part):
            which = str(path) if os.pathsep in paths else "it"
            try:
                self._files[path] = read_yaml(path.read_bytes()) or {}
            except FileNotFoundError:
                continue
            except OSError as error:
                raise CredentialsError(f"{which} cannot be read: {error.strerror}") from None
            except YamlError as error:
                raise CredentialsError(f"{which} is {error}") from None
            if not isinstance(self._files[path], dict):
                raise CredentialsError(f"{which} is not laid out as a kubeconfig")
        if not self._files:
            raise CredentialsError("no such file; set KUBECONFIG or give --kubeconfig")
        if not any(self._files.values()):
            raise CredentialsError("it is empty")

    @property
    def current_context(self) -> str:
        for config in self._files.values():
            if name := config.get("current-context"):
                return str(name)
        raise CredentialsError("it has no current-context; set one or give --context")

    def names(self, kind: str) -> list[str]:
        return [str(entry["name"]) for _, entry in self._entries(kind)]

    def find(self, kind: str, name: str | None) -> Entry:
        """The first file that has the name decides."""
        for path, entry in self._entries(kind):
            if str(entry["name"]) == name:
                if kind not in entry or not isinstance(entry[kind], dict | None):
                    raise CredentialsError(f"Expected key {kind}, a mapping, in its {kind} {quoted(name)}")
                return Entry(entry[kind] or {}, path.parent)
        raise CredentialsError(f"it has no {kind} {quoted(name or '')}")

    def _entries(self, kind: str) -> list[tuple[Path, Json]]:
        found = []
        for path, config in self._files.items():
            entries = config.get(f"{kind}s") or []
            if not isinstance(entries, list) or not all(isinstance(e, dict) and "name" in e for e in entries):
                raise CredentialsError(f"the {kind}s in {path} must be a list in which each has a name")
            found += [(path, entry) for entry in entries]
        return found


def kubeconfig_paths(given: str | None) -> str:
    return given or os.environ.get("KUBECONFIG") or str(Path("~/.kube/config").expanduser())
