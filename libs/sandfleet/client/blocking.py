"""Makes a method of the blocking client from one of the asyncio client."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Method = Callable[Concatenate[Any, P], T]


def blocking(method: Method[P, Coroutine[Any, Any, T]]) -> Method[P, T]:
    """Returns a method that calls `method` on `self._async` and waits, with its parameters and docstring."""

    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        return self._run(lambda: method(self._async, *args, **kwargs))

    return call
