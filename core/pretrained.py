"""Models of transformers, by Hub name or folder."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from .errors import UserError, first_line, require


def load_pretrained(name: str, auto_class: str, model_types: Collection[str]) -> tuple[Any, list[str]]:
    """The model in fp32, and the names of the weights that its files lack."""
    import transformers

    source = str(Path(name).expanduser()) if name.startswith("~") else name
    logging, verbosity = transformers.logging, transformers.logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    # Its report on missing weights would come before ours, and say less.
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        require(config.model_type in model_types, f"{name} is a {config.model_type}, not a {' or '.join(model_types)}.")
        loader = getattr(transformers, auto_class)
        model, report = loader.from_pretrained(source, config=config, dtype="float32", output_loading_info=True)
    except UserError:
        raise
    except Exception as error:  # the Hub's client, safetensors and torch each have classes of their own
        raise UserError(f"Cannot load the model {name}: {first_line(error)}. Check its name or folder.") from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
    return model, sorted(report["missing_keys"])
