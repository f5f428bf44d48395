"""IPython's Jupyter kernel, with the results and the per-cell settings that the E2B SDKs expect."""

import json
import os
import sys
from contextlib import suppress
from typing import Any

from ipykernel import kernelapp
from IPython.core.formatters import BaseFormatter

from .backpressure import BackpressureApp
from .forked_output import UnixIOPubThread
from .installs import Installs
from .lines import CHART_MIME_TYPE, DATA_MIME_TYPE
from .saved_images import SavedImages

MAX_DATA_CELLS = 1_000_000
MAX_JSON_ITEMS = 100_000


class CellSettings:
    """Applies a request's metadata: `variables` once, and `cell_variables` for that cell.

    They cannot come from the command line, because a warm kernel is older than init.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._is_set_up = False
        self._replaced: dict[str, str | None] = {}

    def apply(self, _: object) -> None:
        settings = self._kernel.get_parent().get("metadata", {})
        if not self._is_set_up:
            self._is_set_up = True
            os.environ.update(settings["variables"])
        for name, value in settings.pop("cell_variables", {}).items():
            self._replaced[name] = os.environ.get(name)
            os.environ[name] = value

    def restore(self, _: object) -> None:
        while self._replaced:
            name, value = self._replaced.popitem()
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class ChartFormatter(BaseFormatter):
    """It looks at each value itself, since matplotlib's backend removes what is registered for figures."""

    def __call__(self, value: object) -> dict[str, Any] | None:
        if not isinstance(value, getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
            return None
        with suppress(Exception):  # The picture must not go with it.
            from .charts.figures import chart_of

            return json.loads(json.dumps(chart_of(value), allow_nan=False))  # type: ignore[no-any-return]
        return None


def _columns(frame: Any) -> dict[str, Any] | None:
    if frame.size > MAX_DATA_CELLS:
        return None
    options = {"orient": "values", "date_format": "iso", "double_precision": 15, "default_handler": str}
    try:
        return {str(name): json.loads(column.to_json(**options)) for name, column in frame.items()}
    except (ValueError, OverflowError):  # As for binary cells. It would be reported as the cell's own error.
        return None


def _as_json(value: Any) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False)) if len(value) <= MAX_JSON_ITEMS else None
    except (TypeError, ValueError, RecursionError):
        return None


def _print_text(text: str, printer: Any, _: bool) -> None:
    printer.text(text if len(printer.stack) == 1 else repr(text))  # Quoted only inside something else.


def _add_formats(display: Any) -> None:
    data: Any = BaseFormatter(parent=display, print_method="_repr_sandfleet_data_")
    data.format_type, data._return_type = DATA_MIME_TYPE, dict
    for module in ("pandas", "pandas.core.frame"):  # By name, so that pandas is not imported.
        data.for_type_by_name(module, "DataFrame", _columns)
    display.formatters[DATA_MIME_TYPE] = data
    display.formatters[CHART_MIME_TYPE] = ChartFormatter(parent=display)
    display.active_types = [*display.active_types, DATA_MIME_TYPE, CHART_MIME_TYPE]
    for kind in (dict, list):
        display.formatters["application/json"].for_type(kind, _as_json)
    display.formatters["text/plain"].for_type(str, _print_text)


def main() -> None:
    kernelapp.IOPubThread = UnixIOPubThread  # type: ignore[attr-defined]
    app: Any = BackpressureApp.instance()
    app.initialize()
    sys.path.append("")  # Cells import from their working directory.
    _add_formats(app.shell.display_formatter)
    settings = CellSettings(app.kernel)
    app.shell.events.register("pre_run_cell", settings.apply)
    app.shell.events.register("post_run_cell", settings.restore)
    app.shell.events.register("pre_run_cell", Installs().notice)
    images = SavedImages(app.shell)
    sys.meta_path.insert(0, images)
    app.shell.events.register("pre_run_cell", images.begin_cell)
    app.start()
