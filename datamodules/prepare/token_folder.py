"""Writes what the prepared folders of text, music and graphs have in common: tokenizer.json and meta.json."""

from pathlib import Path
from typing import Any

from ...core.files import write_json, write_text
from ...core.run.folder import FORMAT
from ...core.tokenizer import Tokenizer
from ..tokens.layouts import META


def id_type(tokenizer: Tokenizer) -> str:
    """Returns the NumPy type in which ids are stored: uint16 where that is enough, else uint32."""
    return "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"


def write_description(folder: Path, kind: str, tokenizer: Tokenizer, **contents: Any) -> dict[str, Any]:
    """Writes the tokenizer, and a meta.json with ``contents`` as further keys. Returns that meta.json."""
    meta = {"kind": kind, "format": FORMAT, "dtype": id_type(tokenizer), "vocab_size": tokenizer.vocab_size, **contents}
    write_text(folder / "tokenizer.json", tokenizer.definition)
    write_json(folder / META, meta)
    return meta
