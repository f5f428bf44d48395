"""What every service stands on: settings, health, caches, leadership and the reconcile loop."""

import importlib
import sys

# structlog loads rich if it can, for colours that no service prints. That would cost each process 5 MB.
if "rich" not in sys.modules:
    sys.modules["rich"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("structlog")
    finally:
        del sys.modules["rich"]
