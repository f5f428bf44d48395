"""Reads and writes YAML manifests so that Kubernetes understands each value as it did before.

Its YAML differs from PyYAML's on `y`, `1e3`, `12:30` and more, so no unquoted value is interpreted
here, and no quoted one that could be mistaken loses its quotes.
"""

import codecs
import contextlib
import json
import re
from collections.abc import Iterator
from itertools import count
from typing import Any

import yaml

from sandfleet.kube.yaml_reading import TAG, Loader

MAX_BYTES = 16 << 20
MAX_VALUES = 2_000_000

_SURELY_TEXT = re.compile(r"(?!(?i:y|n)\Z)(?:[A-Za-z/]|--[a-z]).*")


class ManifestError(Exception):
    pass


class Unquoted(str):
    """A scalar as it was written, which may stand for a number or a truth value."""


def read_manifest(raw: bytes) -> list[Any]:
    """Returns a manifest's non-empty documents. No two places in them share a value."""
    if len(raw) > MAX_BYTES:
        raise ManifestError(f"it exceeds {MAX_BYTES >> 20} MiB")
    try:
        values = count()
        return [_unshared(document, values) for document in _documents(raw) if document is not None]
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may be a Secret's.
        # A bracket that is never closed is noticed only far below.
        mark = error.context_mark if "flow" in (error.context or "") else error.problem_mark
        line = f"line {mark.line + 1}: " if mark else ""
        raise ManifestError(f"it is not YAML: {line}{error.problem}") from None
    except yaml.reader.ReaderError:
        raise ManifestError("it is neither UTF-8 nor UTF-16, or has a control character") from None
    except (yaml.YAMLError, ValueError, KeyError):
        raise ManifestError("it is not YAML: it has a wrongly tagged value") from None
    except RecursionError:
        raise ManifestError("it is nested too deeply, or an alias contains itself") from None


def write_manifest(documents: list[Any]) -> str:
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)


def _documents(raw: bytes) -> list[Any]:
    with contextlib.suppress(ValueError):
        return [json.loads(raw)]  # As for kubectl. JSON writes an emoji as two escapes, which YAML forbids.
    # kubectl parses each document apart, so files that were joined may each bring their own mark.
    return list(yaml.load_all(raw.replace(b"\n" + codecs.BOM_UTF8, b"\n"), _Loader))


def _unshared(value: Any, values: Iterator[int]) -> Any:
    """Otherwise a label added to a pod's would also join a selector that is an alias of them."""
    if next(values) > MAX_VALUES:
        raise ManifestError(f"with its aliases written out it has over {MAX_VALUES:,} values")
    if isinstance(value, dict):
        return {key: _unshared(inner, values) for key, inner in value.items()}
    return [_unshared(inner, values) for inner in value] if isinstance(value, list) else value


class _Loader(Loader):
    pass


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _implied_tag(resolver: Any, text: str) -> str:
    return str(resolver.resolve(yaml.ScalarNode, text, (True, False)))


def _construct_scalar(loader: _Loader, node: Any) -> Any:
    if isinstance(node, yaml.ScalarNode) and not node.style and node.tag == _implied_tag(loader, node.value):
        return Unquoted(node.value)
    return yaml.SafeLoader.yaml_constructors[node.tag](loader, node)


def _represent_unquoted(dumper: _Dumper, text: Unquoted) -> yaml.ScalarNode:
    return dumper.represent_scalar(_implied_tag(dumper, text), str(text))


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    style = "|" if "\n" in text else None if _SURELY_TEXT.fullmatch(text) else '"'
    return dumper.represent_scalar(f"{TAG}str", text, style)


for _kind in ("str", "int", "float", "bool", "timestamp", "value"):
    _Loader.add_constructor(TAG + _kind, _construct_scalar)
_Dumper.add_representer(Unquoted, _represent_unquoted)
_Dumper.add_representer(str, _represent_text)
