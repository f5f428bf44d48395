"""A long-running process: settings, logs, signals and exit codes."""

import argparse
import asyncio
import contextlib
import sys
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NoReturn, TypeVar

import structlog
from pydantic import ValidationError

from sandfleet import tracing
from sandfleet.bus import BusError
from sandfleet.kube import CredentialsError
from sandfleet.runtime import event_loop
from sandfleet.runtime.logs import log_as_json
from sandfleet.runtime.settings import ProcessSettings
from sandfleet.runtime.stopping import Stopping
from sandfleet.runtime.telemetry.health import StartError

S = TypeVar("S", bound=ProcessSettings)

log = structlog.get_logger()


@dataclass(frozen=True)
class Program(Generic[S]):
    """What every service runs in. A program that has no use for NATS declares one by itself."""

    name: str
    summary: str
    settings: type[S]
    serve: Callable[[S, Stopping], Coroutine[Any, Any, None]]

    def __call__(self, arguments: Sequence[str] | None = None) -> NoReturn:
        """Runs until a signal stops it, and exits. `arguments` are by default the command line."""
        settings = self._read_settings(sys.argv[1:] if arguments is None else arguments)
        log_as_json(self.name, settings)
        tracing.start_for_service(self.name)
        try:
            event_loop.run(self._run_until_signalled(settings))
        except Exception as failure:
            error: BaseException = failure
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            is_explained = isinstance(error, StartError | CredentialsError | BusError)
            log.error("stopped by an error", error=str(error), exc_info=None if is_explained else failure)
            sys.exit(1)
        log.info("stopped")
        sys.exit(0)

    def _read_settings(self, arguments: Sequence[str]) -> S:
        parser = argparse.ArgumentParser(
            prog=f"sandfleet run {self.name}",
            description=self.summary,
            epilog="Each flag is also a variable: --log-level is SANDFLEET_LOG_LEVEL. The flag wins.",
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        for name, field in self.settings.model_fields.items():
            default = f" Default: {field.default}" if field.default else ""
            text = f"{field.description}{' Required.' if field.is_required() else default}"
            parser.add_argument(f"--{name.replace('_', '-')}", metavar="VALUE", help=text)
        try:
            return self.settings(**vars(parser.parse_args(arguments)))
        except ValidationError as error:
            for problem in error.errors():  # Never the value, which may be a secret.
                name = str(problem["loc"][0])
                text = problem["msg"].removeprefix("Value error, ")
                print(f"--{name.replace('_', '-')} (SANDFLEET_{name.upper()}): {text}", file=sys.stderr)
            sys.exit(2)

    async def _run_until_signalled(self, settings: S) -> None:
        def stop() -> None:
            serving.cancel()

        stopping = Stopping(stop)
        serving = asyncio.create_task(self.serve(settings, stopping))
        stopping.handle_signals()
        with contextlib.suppress(asyncio.CancelledError):
            await serving
