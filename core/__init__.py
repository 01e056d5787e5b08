"""The few torch-free things that every other package needs."""

from .errors import RunError, Stopped, UserError

__version__ = "0.2.0"
__all__ = ["RunError", "Stopped", "UserError"]
