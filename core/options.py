"""Names an option in a message the way that the caller typed it.

Messages are written with command-line flags, such as ``--model.lr``. A caller in Python has typed no flags, so there
the same message says ``lr``, or ``model["lr"]`` for a function that takes its options in sections.

A message also holds the user's own paths and rows, which must stay as they are. So only litrig's own flags are
respelled, and none inside quotes or a path.
"""

import contextlib
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal

Spelling = Literal["flags", "sections", "arguments"]

#: The parts of a config, whose options are written ``--section.name``.
SECTIONS = frozenset(
    {
        "model",
        "data",
        "trainer",
        "checkpoint",
        "backup",
        "hub",
        "wandb",
        "heartbeat",
        "ema",
        "early_stopping",
        "samples",
    }
)
#: The other flags that have an argument of the same name in Python. A test keeps this in step with the verbs.
FLAGS = SECTIONS | {
    *("config", "run_dir", "ckpt_path", "init_from", "shape_from_init", "allow_changes", "seed_everything", "out"),
    "restarts",
    *("tokenizer", "vocab_size", "max_documents", "encoding", "text_field", "val_fraction", "test_fraction"),
    *("markers", "text_rules", "revision", "chat", "system", "adapter", "pretrained"),
    *("triples", "relations", "ticker", "timezone", "date_order", "decimal", "price_scale", "columns"),
    *("extra_columns", "adjusted", "market_rules", "graph_rules", "threshold"),
    *("tokenization", "midi_rules", "seconds", "bars", "harmonize", "soundfont"),
    *("cost_bps", "delay", "horizon", "long_only", "threshold_bps"),
    *("steps", "fits", "timeout"),
    *("prompt", "max_new_tokens", "temperature", "top_k", "top_p", "seed", "primer", "plot"),
    *("cycles", "latent_steps", "supervision_steps", "text", "head", "relation", "queries", "bf16", "push", "public"),
}
_PYTHON_VALUES = {" true": "=True", " false": "=False", " null": "=None"}
_TAKE_NO_VALUE = ("allow_changes", "bf16", "public", "markers", "adapter", "long_only")

_VERBATIM_OR_FLAG = re.compile(
    r"""
    (?P<verbatim>
        `[^`\n]*` | (?<!\w)'[^'\n]*'(?!\w) | (?<![\w\[])"[^"\n]*"(?!\w)   # quoted text
      | (?<=:\ )litrig\ [a-z]+\ .*?(?=\.\s|$)                             # a whole command that the message advises
      | /[^\s/]*(?<![.,:;)])(?:\ --\S+(?:\ [^\s-]\S*)?)+                  # a path, such as runs/gpt --seed 1
    )
    | (?<![^\s(])--(?P<flag>[a-z][a-z0-9_]*(?:\.[a-z][a-z0-9_]*)?)(?![\w/-]|\.\w)(?P<value>\ (?:true|false|null)\b)?
    """,
    re.MULTILINE | re.VERBOSE,
)


@dataclass(eq=False)
class _Section:
    """See :func:`given_in_section`."""

    name: str
    options: Collection[str]
    others: set[str] = field(default_factory=set)


# Lists and not context variables, because a run's other threads write messages too.
_spellings: list[Spelling] = []
_sections: list[_Section] = []


@contextlib.contextmanager
def spelled_as(spelling: Spelling) -> Iterator[None]:
    """Sets the spelling for every thread. The outermost call wins, since it is the one that the user made."""
    in_force = _spellings[0] if _spellings else spelling
    _spellings.append(in_force)
    try:
        yield
    finally:
        _spellings.remove(in_force)


@contextlib.contextmanager
def given_in_section(name: str, options: Collection[str]) -> Iterator[set[str]]:
    """Is for calling one verb from another, where ``--encoding`` was typed as ``--data.encoding``.

    Yields a set that collects the other flags that messages name meanwhile, which this caller has no way to give.
    """
    section = _Section(name, options)
    _sections.append(section)
    try:
        yield section.others
    finally:
        _sections.remove(section)


def spell(flag: str) -> str:
    """Returns an option such as ``model.lr`` as the caller types it. The default spelling is ``arguments``."""
    spelling = _spellings[0] if _spellings else "arguments"
    if spelling == "flags":
        return f"--{flag}"
    section, _, name = flag.partition(".")
    if not name:
        return flag
    return f'{section}["{name}"]' if spelling == "sections" else name


def respell(message: str) -> str:
    """Returns the message with its flags in the caller's spelling."""
    return _VERBATIM_OR_FLAG.sub(_respell_match, message)


def _respell_match(found: re.Match[str]) -> str:
    if found["verbatim"]:
        return found[0]
    flag, value = found["flag"], found["value"] or ""
    if _sections and flag in _sections[-1].options:
        flag = f"{_sections[-1].name}.{flag}"
    elif _sections and flag in FLAGS:
        _sections[-1].others.add(flag)
    if flag not in FLAGS and flag.partition(".")[0] not in SECTIONS:
        return found[0]
    name = spell(flag)
    if name.startswith("--"):
        return name + value
    return name + _PYTHON_VALUES.get(value, "=True" if flag in _TAKE_NO_VALUE else "")
