"""Names the options of a fit's command line that will have no effect."""

from collections.abc import Iterator
from pathlib import Path

from jsonargparse import Namespace

from .preset_files import read_flat

_FOR_RAW_FILES = ("val_fraction", "test_fraction", "encoding", "triples", "timezone")


def _flags(args: list[str]) -> list[str]:
    return [arg[2:].partition("=")[0].replace("init_args.", "") for arg in args if arg.startswith("--")]


def idle_options(args: list[str], options: Namespace, prepared: bool) -> Iterator[str]:
    """``options`` are what ``args`` came to, and ``prepared`` says that the data needed no preparing."""
    typed, model = _flags(args), options.model.get("init_args", {})
    for place in (place for place, arg in enumerate(args[:-1]) if arg == "--config"):
        replaced = set(_flags(args[:place])).difference(["run_dir"], _flags(args[place:]))
        for name in sorted(replaced.intersection(read_flat(args[place + 1]))):
            yield f"--{name} has no effect: the --config after it sets that too. Put --config first."
    if prepared:
        path = options.data.init_args.path
        has_tokenizer = Path(path, "tokenizer.json").exists()
        for name in (*_FOR_RAW_FILES, *(("tokenizer", "vocab_size") if has_tokenizer else ())):
            if f"data.{name}" in typed:
                yield f"--data.{name} has no effect: it is for raw files, and {Path(path).name} is prepared."
    if "model.warmup_ratio" in typed and model.get("warmup_steps") is not None:
        yield f"--model.warmup_ratio has no effect beside warmup_steps {model['warmup_steps']}. Set that to null."
    if "trainer.max_epochs" in typed and "trainer.max_steps" not in typed and options.trainer.max_steps > 0:
        yield (
            f"The config ends the run at step {options.trainer.max_steps:,}, if that comes before "
            "--trainer.max_epochs. To go by epochs alone, add --trainer.max_steps -1."
        )
