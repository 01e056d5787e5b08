"""Names an option in a message the way that the caller typed it.

Messages are written with command-line flags, such as ``--model.lr``. A caller in Python has typed no flags, so there
the same message says ``lr``, or ``model["lr"]`` for a function that takes its options in sections.
"""

import contextlib
import re
from collections.abc import Iterator
from typing import Literal

Spelling = Literal["flags", "sections", "arguments"]

# A whole command that a message advises stays as it is, up to the end of its sentence. So does quoted text.
_COMMAND_OR_FLAG = re.compile(
    r"(?P<verbatim>`[^`\n]*`|(?<!\w)'[^'\n]*'(?!\w)|(?<=: )litrig [a-z]+ .*?(?=\.\s|$))"
    r"|(?<![^\s(])--(?:(?P<section>[a-z_]+)\.)?(?P<name>[a-z][a-z0-9_]*)(?![\w/-]|\.\w)(?P<switch> true| false| null)?",
    re.MULTILINE,
)
_SWITCHES = {" true": "=True", " false": "=False", " null": "=None"}
_BARE_SWITCHES = ("allow_changes",)

_spelling: Spelling | None = None


@contextlib.contextmanager
def spelled_as(spelling: Spelling) -> Iterator[None]:
    """Sets the spelling for every thread. The outermost call wins, since it is the one that the user made."""
    global _spelling
    before = _spelling
    _spelling = before or spelling
    try:
        yield
    finally:
        _spelling = before


def respell(message: str) -> str:
    """Returns the message with its flags in the caller's spelling, which is ``arguments`` unless one was set."""
    return message if _spelling == "flags" else _COMMAND_OR_FLAG.sub(_python_name, message)


def _python_name(found: re.Match[str]) -> str:
    if found["verbatim"]:
        return found["verbatim"]
    section, name = found["section"], found["name"]
    value = _SWITCHES.get(found["switch"], "=True" if name in _BARE_SWITCHES else "")
    return (f'{section}["{name}"]' if section and _spelling == "sections" else name) + value
