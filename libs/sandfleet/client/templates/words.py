"""The quotes and variables in a Dockerfile's words. Pure.

Only the builder knows the image's variables, so a word that uses one is passed on for it to expand.
dockerfile-parse would make such a variable empty, and does not know `${NAME:-default}`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
MAX_DEPTH = 8
MAX_CHARS = 128 << 10
_OPENING = re.compile(rf"\{{({NAME.pattern})(\}}|:?[-+])")


@dataclass(frozen=True)
class Word:
    text: str | None
    """None if it depends on the image's variables."""
    for_builder: str

    @classmethod
    def of(cls, text: str) -> Self:
        return cls(text, text.replace("$", r"\$"))

    def __add__(self, other: "Word") -> "Word":
        if self.for_builder.endswith("\\") and other.for_builder.startswith("$"):
            raise ValueError("a backslash directly before a variable of the image is not supported")
        if len(self.for_builder) + len(other.for_builder) > MAX_CHARS:
            raise ValueError(f"a value has over {MAX_CHARS >> 10} KiB")
        text = None if self.text is None or other.text is None else self.text + other.text
        return Word(text, self.for_builder + other.for_builder)


def expand(raw: str, known: Mapping[str, str | None], *, has_image: bool = True) -> Word:
    """In `known`, None is a variable that is not set. Any other name is the image's. Raises `ValueError`."""
    return _Reader(raw, known, has_image).word(0)


class _Reader:
    def __init__(self, raw: str, known: Mapping[str, str | None], has_image: bool) -> None:
        self._raw = raw
        self._known = known
        self._has_image = has_image
        self._at = 0

    def word(self, depth: int) -> Word:
        """Reads to the end, or within a variable's braces to the closing one."""
        word, quote = Word.of(""), ""
        while char := self._take():
            following = self._raw[self._at : self._at + 1]
            if char == quote or (not quote and char in "'\""):
                quote = "" if quote else char
            elif quote == "'":
                word += Word.of(char)
            elif char == "\\" and (not quote or following in '"$\\'):
                word += Word.of(self._take())
            elif char == "$":
                word += self._variable(depth)
            elif char == "}" and depth and not quote:
                return word
            else:
                word += Word.of(char)
        if quote or depth:
            raise ValueError(f"the closing {quote or '}'} is missing")
        return word

    def _take(self) -> str:
        self._at += 1
        return self._raw[self._at - 1 : self._at]

    def _variable(self, depth: int) -> Word:
        if found := NAME.match(self._raw, self._at):
            name, operator = found[0], ""
        elif found := _OPENING.match(self._raw, self._at):
            name, operator = found[1], found[2].strip("}")
        elif self._raw.startswith("{", self._at):
            shown = "".join(self._raw[self._at :].partition("}")[:2])
            raise ValueError(f"${shown} is not supported; the forms are ${{A}}, ${{A:-b}} and ${{A:+b}}")
        else:
            return Word.of("$")
        if depth >= MAX_DEPTH:
            raise ValueError(f"variables are nested over {MAX_DEPTH} deep")
        self._at = found.end()
        other = self.word(depth + 1) if operator else Word.of("")
        if name not in self._known and self._has_image:
            if re.search(r"[{}]", re.sub(rf"\$\{{{NAME.pattern}\}}", "", other.for_builder)):
                raise ValueError(f"braces within ${{{name}{operator}...}} are not supported")
            return Word(None, f"${{{name}{operator}{other.for_builder}}}")
        value = self._known.get(name)
        is_set = bool(value) if operator.startswith(":") else value is not None
        return other if operator and is_set == operator.endswith("+") else Word.of(value or "")
