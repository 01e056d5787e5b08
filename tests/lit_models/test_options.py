"""help(), an editor and the command line all see a model's inherited options."""

import inspect
import pydoc
import re
import subprocess
import sys
from pathlib import Path
from typing import Unpack

import jsonargparse
import pytest

from litrig.lit_models import (
    GPT,
    TRNTR,
    BaseModule,
    CausalLM,
    Conformer,
    GraphMERT,
    LanguageModelOptions,
    MusicTransformer,
    TrainingOptions,
)
from tests.processes import ROOT

MODELS = [CausalLM, GPT, TRNTR, MusicTransformer, Conformer, GraphMERT]
TINY = {"vocab_size": 5, "context": 4}


class Untyped(GPT):
    def __init__(self, colour: str = "red", **kwargs):
        super().__init__(layers=1, heads=1, width=4, **kwargs)


class Typed(CausalLM):
    """A model from outside.

    Args:
        colour: Its colour.
    """

    def __init__(self, colour: str = "red", **kwargs: Unpack[LanguageModelOptions]):
        super().__init__(**kwargs)


def command_line_defaults(model_class):
    parser = jsonargparse.ArgumentParser()
    parser.add_class_arguments(model_class)
    return parser.get_defaults().as_dict()


@pytest.mark.parametrize(("options", "model_class"), [(TrainingOptions, BaseModule), (LanguageModelOptions, CausalLM)])
def test_the_typed_options_are_the_base_classes_arguments(options, model_class):
    parameters = inspect.signature(model_class).parameters
    assert options.__annotations__ == {name: parameter.annotation for name, parameter in parameters.items()}


@pytest.mark.parametrize("model_class", [*MODELS, Typed])
def test_help_shows_every_option_of_the_command_line_with_its_default_and_description(model_class):
    defaults = command_line_defaults(model_class)
    assert defaults["lr"] == 6e-4
    parameters = inspect.signature(model_class).parameters
    assert [(name, parameter.default) for name, parameter in parameters.items()] == list(defaults.items())
    assert parameters["lr"].kind is inspect.Parameter.KEYWORD_ONLY
    shown = pydoc.render_doc(model_class, renderer=pydoc.plaintext).partition("Method resolution order")[0]
    assert "lr: float = 0.0006" in shown
    assert re.findall(r"^ \|      (\w+): [A-Za-z]", shown.partition("Args:")[2], re.MULTILINE) == list(defaults)


def test_a_subclass_with_plain_kwargs_keeps_its_own_signature():
    assert list(inspect.signature(Untyped).parameters) == ["colour", "kwargs"]
    defaults = command_line_defaults(Untyped)
    assert (defaults["colour"], defaults["form"], defaults["lr"]) == ("red", "gpt2", 6e-4) and "layers" not in defaults
    saved = Untyped("blue", lr=0.5, **TINY).hparams
    assert (saved["colour"], saved["layers"], saved["lr"], saved["beta1"]) == ("blue", 1, 0.5, 0.9)


def test_a_model_is_not_called_with_its_constructors_arguments():
    assert list(inspect.signature(GPT("gpt2", 1, 1, 4, **TINY)).parameters) == ["args", "kwargs"]


@pytest.mark.slow
def test_a_type_checker_sees_the_options_and_what_load_returns():
    Path("litrig").symlink_to(ROOT)
    Path("script.py").write_text(
        "from litrig import workflows\n"
        "from litrig.lit_models import GPT\n"
        "GPT(layers=2, context=8, lr=0.1)\n"
        "GPT(lr='fast')\n"
        "GPT(learning_rate=0.1)\n"
        "reveal_type(workflows.load('run', GPT))\n"
        "reveal_type(workflows.load('run'))\n"
    )
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "--ignore-missing-imports", "script.py"]
    printed = subprocess.run(command, capture_output=True, text=True).stdout
    assert re.findall(r"script.py:(\d+): error", printed) == ["4", "5"], printed
    assert re.findall(r'Revealed type is ".*\.(\w+)"', printed) == ["GPT", "LightningModule"]
