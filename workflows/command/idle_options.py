"""Warns of the options of a fit's command line that will have no effect."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from jsonargparse import Namespace

from .command_line import Option


def idle_option_warnings(given: Sequence[Option], parsed: Namespace, unused_by_data: Collection[str]) -> Iterator[str]:
    """Yields a message for each option that was typed in vain.

    Args:
        given: The command's options, in order.
        parsed: The values that they came to.
        unused_by_data: The DataModule's arguments that are for raw files, if the data is prepared already.
    """
    typed = {option.name for option in given if option.config is None}
    in_force = {option.name: option for option in given}
    for name in sorted(typed - {"run_dir"}):
        if in_force[name].config is not None:
            flag = name.removesuffix(".class_path")
            yield f"--{flag} has no effect: the --config after it sets that too. Put --config first."
    for name in sorted(unused_by_data):
        if f"data.{name}" in typed:
            folder = Path(parsed.data.init_args.path).name
            yield f"--data.{name} has no effect: it is for raw files, and {folder} is prepared."
    warmup_steps = parsed.model.get("init_args.warmup_steps")
    if "model.warmup_ratio" in typed and warmup_steps is not None:
        yield f"--model.warmup_ratio has no effect beside warmup_steps {warmup_steps}. Give --model.warmup_steps null."
    if "trainer.max_epochs" in typed and "trainer.max_steps" not in typed and parsed.trainer.max_steps > 0:
        yield (
            f"The config ends the run at step {parsed.trainer.max_steps:,}, if that comes before "
            "--trainer.max_epochs. To go by epochs alone, add --trainer.max_steps -1."
        )
