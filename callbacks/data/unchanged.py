"""Checks before a save that the training data is still what the run began with."""

from lightning import Trainer

from ...core.errors import UserError
from ...core.parallel.ranks import from_every_rank
from ...core.protocols import DetectsChangedData
from .feed import Feed


def require_unchanged_data(trainer: Trainer, feed: Feed | None) -> None:
    """Raises on every rank if the data has changed on any. Each machine may have its own copy of the files."""
    problem = None
    try:
        for loader in feed.loaders.flattened if feed else ():
            for part in (loader, getattr(loader, "dataset", None)):
                if isinstance(part, DetectsChangedData):
                    part.require_unchanged()
    except UserError as error:
        problem = str(error)
    if problem := next(filter(None, from_every_rank(trainer, problem)), None):
        raise UserError(problem)
