"""Users' YAML, read as kubectl reads it: by libyaml's parser, from which kubectl's descends."""

from typing import Any

import yaml
from yaml.composer import Composer

TAG = "tag:yaml.org,2002:"


class Loader(Composer, yaml.CSafeLoader):
    """With Python's composer, since deep nesting can make the one in C crash the process."""

    def __init__(self, stream: bytes | str) -> None:
        yaml.CSafeLoader.__init__(self, stream)
        Composer.__init__(self)


class YamlError(Exception):
    """It quotes nothing, since any line may hold a credential."""


def read_yaml(source: bytes | str) -> Any:
    """Its first document, or None."""
    try:
        return next(yaml.load_all(source, Loader), None)
    except Exception as error:  # A tag such as !!bool can raise anything, with the value in it.
        mark = getattr(error, "problem_mark", None)
        raise YamlError("not YAML" + (f" at line {mark.line + 1}" if mark else "")) from None


def is_true(value: object) -> bool:
    return str(value).lower() in ("true", "yes", "y", "on")


def _text(_: Loader, node: yaml.ScalarNode) -> Any:
    return node.value


def _number_or_text(loader: Loader, node: yaml.ScalarNode) -> Any:
    return node.value if ":" in node.value else yaml.SafeLoader.yaml_constructors[node.tag](loader, node)


# To Kubernetes, `2024-01-31`, `=` and `12:30` are text.
for _kind in ("timestamp", "value"):
    Loader.add_constructor(TAG + _kind, _text)
for _kind in ("int", "float"):
    Loader.add_constructor(TAG + _kind, _number_or_text)
