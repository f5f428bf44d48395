"""Has commands trust the firewall's authority, and still the authorities of their own image."""

import os
import re
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from sandfleet.egress.pod import AUTHORITY_FILE, trust_variables
from sandfleet.envd.pod import TRUST_DIRECTORY_VARIABLE

# No snapshot holds them. The second is for an agent that is not root, or a read-only root.
FOLDERS = (Path("/run/sandfleet-authorities"), Path("/dev/shm/.sandfleet-authorities"))
# Those of Debian and Alpine, of Red Hat, and of SUSE.
SYSTEM_BUNDLES = (
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
)
MAX_BUNDLE_BYTES = 4 << 20
_CERTIFICATE = re.compile(rb"-----BEGIN ((?:TRUSTED )?CERTIFICATE)-----([^-]+)-----END \1-----")


class _Merge(NamedTuple):
    sources: tuple[str, str]
    versions: object
    result: str


class Trust:
    """`directory` is the firewall's. Files are merged anew when one changes, as by update-ca-certificates."""

    def __init__(self, directory: str, folders: Sequence[Path] = FOLDERS) -> None:
        self.defaults = trust_variables(directory)
        self._authority = f"{directory}/{AUTHORITY_FILE}"
        self._folders = folders
        self._merges: dict[str, _Merge] = {}

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """What to set on top of `environment`."""
        system = next(filter(os.path.isfile, SYSTEM_BUNDLES), None)
        chosen = {}
        for name, default in self.defaults.items():
            if (own := environment.get(name) or default) != default:
                chosen[name] = self._merged(name, own, self._authority)
            elif system and default != self._authority:
                chosen[name] = self._merged("system", default, system)
            else:
                chosen[name] = default
        return chosen

    def write_again(self) -> None:
        """In a new Pod, for the restored processes whose variables name merged files."""
        merges, self._merges = self._merges, {}
        for name, merge in merges.items():
            self._merged(name, *merge.sources)

    def _merged(self, name: str, path: str, added: str) -> str:
        """A file with the certificates of both. It is `path` if that has them all, or nothing can be done."""
        with suppress(OSError, ValueError):
            versions = (_version(path), _version(added))
            known = self._merges.get(name)
            if not (known and known.versions == versions and Path(known.result).exists()):
                self._merges[name] = _Merge((path, added), versions, self._write(name, path, added))
            return self._merges[name].result
        return path

    def _write(self, name: str, path: str, added: str) -> str:
        own, more = _certificates(path), _certificates(added)
        if more.keys() <= own.keys():
            return path
        for folder in self._folders:
            with suppress(OSError):
                _make_own_folder(folder)
                (draft := folder / f".{name}").write_bytes(b"\n".join([*(own | more).values(), b""]))
                draft.chmod(0o644)
                return str(draft.replace(folder / f"{name}.pem"))
        return path


def _make_own_folder(folder: Path) -> None:
    """Any user can make one in /dev/shm, and could then choose where the agent writes."""
    folder.mkdir(0o755, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(f"{folder} is not the agent's")


def _version(path: str) -> tuple[object, ...]:
    found = Path(path).stat()
    if not Path(path).is_absolute() or not Path(path).is_file() or found.st_size > MAX_BUNDLE_BYTES:
        raise ValueError(f"{path} is no bundle")
    return path, found.st_ino, found.st_size, found.st_ctime_ns


def _certificates(path: str) -> dict[bytes, bytes]:
    """By their content, however its lines are broken. A key in the file is left out."""
    return {b"".join(found[2].split()): found[0] for found in _CERTIFICATE.finditer(Path(path).read_bytes())}


TRUST = Trust(directory) if (directory := os.environ.get(TRUST_DIRECTORY_VARIABLE)) else None
"""None in a Pod without the firewall."""
