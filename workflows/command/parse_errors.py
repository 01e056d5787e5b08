"""jsonargparse's errors list every alternative that it tried; the user needs the one that matters."""

import contextlib
import difflib
import inspect
import pkgutil
import re
from collections.abc import Collection, Iterator

from ...core.errors import UserError
from ...datamodules import ChainGraphs, MarketShards, TokenFiles
from ...lit_models import GPT, TRNTR, Conformer, GraphMERT, MusicTransformer
from .preset_files import preset_names

_OUR_CLASSES: dict[str, tuple[type, ...]] = {
    "model": (GPT, TRNTR, MusicTransformer, Conformer, GraphMERT),
    "data": (TokenFiles, MarketShards, ChainGraphs),
}
#: What hand-written loops call our options.
_ALIASES = {"learning_rate": "lr", "block_size": "context", "epochs": "max_epochs", "steps": "max_steps"}
_ALIASES |= {"max_iters": "max_steps", "output_dir": "run_dir", "seed": "seed_everything"}
_SEE_HELP = " (--help lists the options.)"
_NOISE = ("Does not validate against", "Subtypes:", "Errors:", "Expected a <class 'NoneType'>", "Given value")


@contextlib.contextmanager
def user_errors_unwrapped() -> Iterator[None]:
    """jsonargparse buries a constructor's error in one about types."""
    try:
        yield
    except ValueError as error:
        if isinstance(error.__cause__, UserError | OSError) and not isinstance(error, UserError):
            raise UserError(str(error.__cause__)) from error
        raise


def arguments_of(kind: type) -> set[str]:
    """Of its constructor, and of those that it passes ``**kwargs`` on to."""
    constructors = [vars(base)["__init__"] for base in kind.__mro__[:-1] if "__init__" in vars(base)]
    return {name for one in constructors for name in inspect.signature(one).parameters} - {"self", "args", "kwargs"}


def _suggestion(typed: str, options: Collection[str], section: str = "", own: type | None = None) -> str:
    """``own`` is the class of the ``section`` in which the mistake was made."""
    known = set(options)
    for part, classes in (_OUR_CLASSES | ({section: (own,)} if own else {})).items():
        known |= {f"{part}.{name}" for kind in classes for name in arguments_of(kind)}
    name = typed.replace("-", "_").rpartition(".")[2]
    close = difflib.get_close_matches(_ALIASES.get(name, name), {one.rpartition(".")[2] for one in known}, 1, 0.8)
    meant = sorted(f"--{one}" for one in known if one.rpartition(".")[2] in close)
    meant = [one for one in meant if one.startswith(f"--{section}.")] or meant
    return f" Did you mean {' or '.join(meant)}?" if meant else ""


def _missing(message: str) -> str | None:
    found = re.search(r"(?:Option|Key) ['\"]([\w.]+)['\"] is required|required: ([\w.]+)", message)
    name = (found[1] or found[2]).removeprefix("fit.").replace("init_args.", "") if found else ""
    if name == "model":
        return "Give --config with a preset (`litrig presets` lists them) or a YAML file, or give --model."
    if name.endswith(".model"):
        return "This checkpoint records no config. Give the --model and --data that it was trained with."
    if name in ("path", "data.path"):
        return "Give --data.path: a folder that `litrig prepare` made, or the raw files."
    if found := re.match(r"argument --(model|data)\b.*expected one argument", message):
        return f"Each --{found[1]}.OPTION needs a value; a switch takes true or false."
    return None


def _unknown(message: str, options: Collection[str]) -> str | None:
    if found := re.search(r"key \"(model|data)\".*class_path '([\w.]+)':\s+Option '(\w+)' is not acc", message, re.S):
        section, path, name = found.groups()
        if path.startswith("lightning."):
            return f"--{section}.{name} comes before anything that names the {section}. Put --config first."
        kind = pkgutil.resolve_name(path)
        return (
            f"{kind.__name__} has no --{section}.{name}.{_suggestion(name, options, section, kind)} "
            f"See: litrig fit --{section}.help {path}"
        )
    if found := re.match(r"(?:unrecognized arguments:|ambiguous option:) --([\w.-]+)", message):
        if found[1] == "resume":
            return "There is no --resume: the same command goes on with the run."
        if hint := _suggestion(found[1], options):
            return f"There is no --{found[1]}.{hint}"
    if (found := re.match(r"unrecognized arguments: (\S+)", message)) and found[1] in preset_names():
        return f"Give the preset as --config {found[1]}."
    if found := re.match(r"Parser key \"data\".*?import path (?:string|format): (\S+)", message, re.S):
        return f"--data names a class. For files, give --data.path {found[1]}."
    return None


def _wrong_value(message: str) -> str | None:
    option = ".".join(re.findall(r'Parser key "([\w.]+)"', message))
    if choices := re.findall(r"Expected a typing.Literal\[(.*?)\]", message):
        return f"--{option} must be one of {', '.join(choices).replace(chr(39), '')}."
    if found := re.search(r"Expected a <class '(int|float|bool)'>\. Got value: (.*)", message):
        wanted = {"int": "a whole number", "float": "a number", "bool": "true or false"}[found[1]]
        return f"--{option} must be {wanted}, not {found[2]}."
    return None


def explain(message: str, options: Collection[str] = ()) -> str:
    """``options`` are the names of those that do not depend on a class, such as trainer.max_steps."""
    if message.endswith(_SEE_HELP):  # a parser inside this one has been here
        return message
    lines = [line.strip(" -") for line in message.splitlines()]
    plain = " ".join(line for line in lines if line and not line.startswith(_NOISE)) + _SEE_HELP
    return _missing(message) or _unknown(message, options) or _wrong_value(message) or plain
