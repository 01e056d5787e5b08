"""Every verb as a plain function, with ``load`` and ``trainer``.

Each is imported on first use, so that ``status`` and ``--help`` do not wait for torch.
"""

from typing import TYPE_CHECKING

from ..core.lazy import lazy_exports

if TYPE_CHECKING:
    from .completion import complete
    from .exporting import export
    from .forecasting import forecast
    from .generation import generate
    from .html_report import report
    from .lightning_verbs import fit, predict, test, validate
    from .preparation import prepare
    from .preset_files import presets
    from .rig import trainer
    from .run_status import status
    from .trained import load

__all__ = [
    "complete",
    "export",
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
    **dict.fromkeys(("fit", "validate", "test", "predict"), "lightning_verbs"),
    "complete": "completion",
    "export": "exporting",
    "forecast": "forecasting",
    "generate": "generation",
    "load": "trained",
    "prepare": "preparation",
    "presets": "preset_files",
    "report": "html_report",
    "status": "run_status",
    "trainer": "rig",
}
__getattr__ = lazy_exports(__name__, _HOMES)
