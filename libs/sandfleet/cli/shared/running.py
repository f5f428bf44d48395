"""Runs a command's coroutine, and turns its errors and signals into exit codes."""

import asyncio
import inspect
import signal
import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import typer

from sandfleet.bus import BusError
from sandfleet.cli.shared.output import Format, fail, print_json
from sandfleet.client.connection import as_sandfleet_error
from sandfleet.messages.errors import SandfleetError

INTERRUPTED = 130
T = TypeVar("T")


def run(work: Coroutine[Any, Any, T], output: Format = Format.TABLE) -> T:
    """Runs `work`. Ctrl-C, SIGTERM and SIGHUP cancel it, which lets a waiting claim withdraw."""

    async def until_terminated() -> T:
        task = asyncio.current_task()
        assert task
        if sys.platform != "win32":
            for ending in (signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(ending) is not signal.SIG_IGN:  # As under nohup.
                    asyncio.get_running_loop().add_signal_handler(ending, task.cancel)
        try:
            return await work
        except BusError as error:
            raise as_sandfleet_error(error) from None

    try:
        return asyncio.run(until_terminated())
    except SandfleetError as error:
        if output == Format.JSON:
            print_json({"error": error.info.plain()})
        fail(str(error))
    except (KeyboardInterrupt, asyncio.CancelledError):
        raise typer.Exit(INTERRUPTED) from None


def with_flags(
    command: Callable[..., None], work: Callable[..., object], flags: dict[str, Any]
) -> Callable[..., None]:
    """Shows Typer `command` as `work`, less its first parameter, and with these further optional flags."""
    _, *declared = inspect.signature(work).parameters.values()
    parameters = [each for each in declared if each.kind is not each.VAR_KEYWORD] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        for name, flag in flags.items()
    ]
    command.__name__, command.__doc__ = work.__name__, work.__doc__
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
