"""Every verb as a plain function, with ``load`` and ``trainer``.

Each is imported on first use, so that ``status`` and ``--help`` do not wait for torch.
"""

from typing import TYPE_CHECKING

from ..core.lazy import lazy_exports

if TYPE_CHECKING:
    from .checking.check import check
    from .command.lightning_verbs import fit, predict, test, validate
    from .command.preparation import prepare
    from .command.preset_files import presets
    from .extraction.extracting import extract
    from .inference.completion import complete
    from .inference.forecasting import forecast
    from .inference.generation import generate
    from .reporting.html_report import report
    from .reporting.run_status import status
    from .trading.backtesting import backtest
    from .training.rig import trainer
    from .weights.exporting import export
    from .weights.trained import load

__all__ = [
    "backtest",
    "check",
    "complete",
    "export",
    "extract",
    "fit",
    "forecast",
    "generate",
    "load",
    "predict",
    "prepare",
    "presets",
    "report",
    "status",
    "test",
    "trainer",
    "validate",
]

_HOMES = {
    "backtest": "trading.backtesting",
    "check": "checking.check",
    "complete": "inference.completion",
    "export": "weights.exporting",
    "extract": "extraction.extracting",
    "fit": "command.lightning_verbs",
    "forecast": "inference.forecasting",
    "generate": "inference.generation",
    "load": "weights.trained",
    "predict": "command.lightning_verbs",
    "prepare": "command.preparation",
    "presets": "command.preset_files",
    "report": "reporting.html_report",
    "status": "reporting.run_status",
    "test": "command.lightning_verbs",
    "trainer": "training.rig",
    "validate": "command.lightning_verbs",
}
__getattr__ = lazy_exports(__name__, _HOMES)
