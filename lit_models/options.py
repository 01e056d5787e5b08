"""Shows the options that a model passes on to its base class, in an editor and in ``help()``.

A constructor declares them as ``**kwargs: Unpack[TrainingOptions]``, which is all that an editor or a type checker
needs. Their defaults and descriptions stand only in the class that uses them, and
:func:`show_inherited_options` copies those into the subclass's signature and docstring.
"""

import inspect
from typing import Any, Literal, TypedDict, Unpack, get_args, get_origin


class TrainingOptions(TypedDict, total=False):
    """The arguments of :class:`~.base.BaseModule`."""

    lr: float
    optimizer: Literal["adamw", "adamw8bit", "muon"]
    weight_decay: float
    beta1: float
    beta2: float
    eps: float
    muon_momentum: float
    embedding_lr_scale: float
    head_lr_scale: float
    grad_clip: float
    schedule: Literal["cosine", "linear", "hold"]
    warmup_steps: int | None
    warmup_ratio: float
    min_lr_ratio: float
    schedule_steps: int | None
    tf32: bool
    compile: bool
    activation_checkpointing: bool
    decay_ratio: float


class LanguageModelOptions(TrainingOptions, total=False):
    """The arguments of :class:`~.causal_lm.CausalLM`."""

    vocab_size: int | None
    context: int | None
    period: int | None


class _ConstructorSignature:
    """A class's ``__signature__``, which ``inspect.signature`` reads.

    A plain attribute would also stand for a call of the model, and for a subclass's own constructor. Nor can it be set
    on ``__init__``: Lightning expects a local variable there for each parameter, when it saves the hyperparameters.
    """

    def __init__(self, constructor: object, signature: inspect.Signature) -> None:
        self.constructor = constructor
        self.signature = signature

    def __get__(self, instance: object, owner: Any) -> inspect.Signature | None:
        return self.signature if instance is None and owner.__init__ is self.constructor else None


def show_inherited_options(model_class: Any) -> None:
    """Lists the options behind ``**kwargs: Unpack[...]`` in the class's signature and docstring.

    A class whose constructor has no such annotation, or names options that its base class lacks, stays as it is.
    """
    constructor = vars(model_class).get("__init__")
    if not inspect.isfunction(constructor) or get_origin(constructor.__annotations__.get("kwargs")) is not Unpack:
        return
    (options,) = get_args(constructor.__annotations__["kwargs"])
    base = next(base for base in model_class.__mro__[1:] if "__init__" in vars(base))
    base_parameters = inspect.signature(base).parameters
    if not options.__annotations__.keys() <= base_parameters.keys():
        return

    _self, *own, _kwargs = inspect.signature(constructor).parameters.values()
    inherited = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in base_parameters.items()
        if name in options.__annotations__
    ]
    model_class.__signature__ = _ConstructorSignature(constructor, inspect.Signature([*own, *inherited]))
    model_class.__doc__ = _with_inherited_arguments(model_class.__doc__ or "", base.__doc__ or "")
    # The command line would take the options from the TypedDict, which has no defaults. Without the annotation it
    # follows the call of super().__init__.
    constructor.__annotations__["kwargs"] = Any


def _with_inherited_arguments(docstring: str, base_docstring: str) -> str:
    """Appends the base class's ``Args:`` section, which comes last in its docstring, to the subclass's."""
    heading = "\n\nArgs:"
    docstring = inspect.cleandoc(docstring)
    inherited = inspect.cleandoc(base_docstring).partition(heading)[2]
    return docstring + ("" if heading in docstring else heading) + inherited
