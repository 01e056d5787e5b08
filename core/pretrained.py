"""Loads a pretrained model of the transformers library, by Hub name or from a folder."""

import contextlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from .errors import UserError, first_line, require


def load_pretrained(name: str, auto_class: str, model_types: Collection[str]) -> tuple[Any, list[str]]:
    """Returns the model in fp32, and the names of the weights that its files lack.

    Args:
        name: A Hub name or a folder.
        auto_class: The class of transformers that loads it, such as AutoModelForCausalLM.
        model_types: The architectures that are accepted, as a config's ``model_type`` names them.
    """
    import transformers

    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        with quiet_transformers():
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            require(
                config.model_type in model_types, f"{name} is a {config.model_type}, not a {' or '.join(model_types)}."
            )
            loader = getattr(transformers, auto_class)
            model, report = loader.from_pretrained(source, config=config, dtype="float32", output_loading_info=True)
    except UserError:
        raise
    except Exception as error:  # the Hub's client, safetensors and torch each raise classes of their own
        raise UserError(f"Cannot load the model {name}: {first_line(error)}. Check its name or folder.") from error
    return model, sorted(report["missing_keys"])


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silences transformers, whose report on missing weights would come before litrig's and say less."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()
