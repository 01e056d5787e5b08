"""Chooses where to break a run. Each break costs one more start of the command, so there is one of each kind."""

from collections.abc import Sequence
from itertools import pairwise

from .plan import Break, Record


def choose_breaks(records: Sequence[Record]) -> list[Break]:
    """Returns a stop and a kill in mid-epoch, a stop in a validation and one between epochs, as far as they exist."""
    batches = [record for record in records if record.rank == 0 and record.moment == "after"]
    validations = [record for record in records if record.rank == 0 and record.moment == "validation"]
    neighbours = [(one, following) for one, following in pairwise(batches) if one.run == following.run]
    step_ends = [(one, following) for one, following in neighbours if one.closes_step]
    epoch_ends = [one for one, following in neighbours if one.epoch != following.epoch]
    validated = {record.place for record in validations}
    in_mid_epoch = [pair for pair in step_ends if pair[0].epoch == pair[1].epoch and pair[0].place not in validated]

    breaks = []
    if candidates := in_mid_epoch or step_ends:
        stopped, _ = candidates[len(candidates) // 4]
        breaks.append(Break("stop", stopped.place, stopped.step))
        # Late, where an epoch's hooks have had their effect. The batch in which the kill comes is trained twice.
        saved, killed = candidates[len(candidates) * 3 // 4]
        breaks.append(Break("kill", killed.place, killed.step, saved.batch, not killed.closes_step))
    if validations:
        breaks.append(Break("validation", validations[0].place, validations[0].step))
    if epoch_ends:
        # Not right after the stop in a validation, if there is a choice: nothing new would be saved.
        end = next((one for one in epoch_ends if not validations or one.place != validations[0].place), epoch_ends[0])
        breaks.append(Break("epoch", end.place, end.step))
    return breaks
