"""Makes a cell wait for the reader of its output. Jupyter would drop that output, or let it fill memory."""

import zmq
from ipykernel.iostream import OutStream
from ipykernel.kernelapp import IPKernelApp

from .lines import QUEUED_MESSAGES

UNSENT_CHARS = 128 * 2**10


class BackpressureStream(OutStream):
    """A flush waits its turn at the socket. IPython flushes before each result, which paces those too."""

    flush_timeout = None  # type: ignore[assignment]
    _unsent_chars = 0

    def write(self, string: str) -> int | None:  # type: ignore[override]
        # A lone surrogate cannot be sent, and would take all the output around it along.
        super().write(
            string.encode(errors="backslashreplace").decode() if isinstance(string, str) else string
        )
        self._unsent_chars += len(string)
        if self._unsent_chars > UNSENT_CHARS:
            self._unsent_chars = 0
            self.flush()  # type: ignore[no-untyped-call]
        return len(string)


class BackpressureApp(IPKernelApp):
    def init_iopub(self, context: "zmq.Context[zmq.Socket[bytes]]") -> None:
        """Through the context, since a socket's queues get their length as it is bound."""
        options: dict[int, int] = {zmq.SNDHWM: QUEUED_MESSAGES, zmq.XPUB_NODROP: 1}
        context.sockopts.update(options)
        super().init_iopub(context)  # type: ignore[no-untyped-call]
        for option in options:
            del context.sockopts[option]
        self.outstream_class = f"{__name__}.{BackpressureStream.__name__}"
