"""Turns text into token ids and back. Every tokenizer is stored in the format of the `tokenizers` library."""

import contextlib
import json
import re
import sys
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from .errors import UserError, first_line, require

#: The target at a position that the loss ignores, as in PyTorch's cross_entropy.
IGNORE = -100
END_OF_TEXT = "<|endoftext|>"
#: The usual names of the token between two documents, in order of preference.
_SEPARATORS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_MAX_VOCAB_SIZE = 10_000_000
#: SentencePiece's token for one raw byte.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Tokenizer:
    """Wraps a tokenizer of the `tokenizers` library. It never truncates, pads or adds special tokens.

    Args:
        definition: The text of a tokenizer.json.
    """

    def __init__(self, definition: str) -> None:
        self.definition = definition
        self._inner = tokenizers.Tokenizer.from_str(definition)
        self._inner.no_truncation()
        self._inner.no_padding()
        self.vocabulary: dict[str, int] = self._inner.get_vocab()
        self.vocab_size = max(self.vocabulary.values()) + 1
        #: The id of the token between two documents, if there is one.
        self.separator = next((self.vocabulary[name] for name in _SEPARATORS if name in self.vocabulary), None)
        #: The ids of the special tokens.
        self.special = sorted(index for index, token in self._inner.get_added_tokens_decoder().items() if token.special)

    @classmethod
    def of_characters(cls, ids: dict[str, int], separator: bool = False) -> "Tokenizer":
        """Makes a character tokenizer from each character's id. ``separator`` adds an end-of-text token."""
        inner = tokenizers.Tokenizer(models.BPE(ids, []))
        inner.decoder = decoders.Fuse()
        if separator:
            inner.add_special_tokens([END_OF_TEXT])
        return cls(inner.to_str())

    @classmethod
    def of_names(cls, names: Sequence[str]) -> "Tokenizer":
        """Makes a tokenizer for tokens that are not text, such as music events. It reads names between spaces."""
        inner = tokenizers.Tokenizer(models.WordLevel({name: index for index, name in enumerate(names)}))
        inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        return cls(inner.to_str())

    @classmethod
    def train_bpe(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """Trains byte-level BPE, which can encode any text. A small corpus yields fewer tokens than asked for."""
        return cls._trained(texts, vocab_size, pre_tokenizers.ByteLevel(add_prefix_space=False), [END_OF_TEXT])

    @classmethod
    def train_words(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """Trains BPE with RoBERTa's special tokens, in which a word has the same tokens wherever it stands.

        To that end it drops all whitespace but line ends, so it suits a model that reads text and does not write it.
        """
        words = pre_tokenizers.Split(tokenizers.Regex(r"\w+|\n+|[^\w\s]+"), "removed", invert=True)
        splitter = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(add_prefix_space=True, use_regex=False)])
        return cls._trained(texts, vocab_size, splitter, ["<s>", "<pad>", "</s>", "<unk>", "<mask>"])

    @classmethod
    def _trained(
        cls, texts: Iterable[str], vocab_size: int, splitter: pre_tokenizers.PreTokenizer, special: list[str]
    ) -> "Tokenizer":
        # The library reserves room for that many tokens first, and aborts the process if there is none.
        require(vocab_size <= _MAX_VOCAB_SIZE, f"--vocab_size must be at most {_MAX_VOCAB_SIZE:,}, not {vocab_size}.")
        inner = tokenizers.Tokenizer(models.BPE())
        inner.pre_tokenizer = splitter
        inner.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=special,
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        inner.train_from_iterator(texts, trainer)
        return cls(inner.to_str())

    @classmethod
    def find(cls, name: str) -> "Tokenizer":
        """Loads a tokenizer file, a folder with a tokenizer.json, or the tokenizer of a model on the Hub."""
        path = Path(name).expanduser()
        try:
            file = path / "tokenizer.json" if path.is_dir() else path
            if file.exists() or path.suffix == ".json":
                return cls(file.read_text(encoding="utf-8"))
            if not path.exists():
                from huggingface_hub import errors, hf_hub_download

                with contextlib.suppress(errors.RemoteEntryNotFoundError):
                    return cls(Path(hf_hub_download(name, "tokenizer.json")).read_text(encoding="utf-8"))
            # Older models, CodeBERT among them, have only the files from which transformers makes one.
            from transformers import AutoTokenizer

            converted: Any = AutoTokenizer.from_pretrained(path if path.exists() else name, trust_remote_code=False)
            require(len(converted) > len(converted.all_special_ids), "it has no tokenizer files")
            return cls(converted.backend_tokenizer.to_str())
        except Exception as error:  # the tokenizers library raises a bare Exception
            raise UserError(
                f"Cannot load the tokenizer {name}: {first_line(error)}. "
                "Give char, bpe, a tokenizer.json file, or the Hub name of a model that has one."
            ) from error

    def encode(self, text: str) -> np.ndarray:
        """Returns the ids (tokens,), as int64."""
        return self.encode_all([text])[0]

    def encode_all(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Encodes several texts, in parallel."""
        if self._ids_by_code_point is not None:
            return [self._encode_characters(text, self._ids_by_code_point) for text in texts]
        encodings = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, dtype=np.int64) for encoding in encodings]

    def encode_with_offsets(self, text: str) -> tuple[list[int], np.ndarray]:
        """Returns the ids, and the character offsets (2, tokens) at which they start and end.

        A special token's name, such as <mask>, is encoded as ordinary text.
        """
        self._inner.encode_special_tokens = True
        try:
            encoding = self._inner.encode(text, add_special_tokens=False)
        finally:
            self._inner.encode_special_tokens = False
        return encoding.ids, np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T.copy()

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    @cached_property
    def token_bytes(self) -> np.ndarray:
        """Returns the length of each token in UTF-8 bytes, (vocab_size,). A special token has none."""
        ordinary = {token: index for token, index in self.vocabulary.items() if index not in self.special}
        lengths = np.zeros(self.vocab_size, dtype=np.int64)
        byte_level = isinstance(self._inner.decoder, decoders.ByteLevel)
        # Decoders drop the space before a text's first word, so a token is measured after another one.
        prefix = ordinary.get("a", min(ordinary.values()))
        prefix_bytes = len(self.decode([prefix]).encode())
        for token, index in ordinary.items():
            if byte_level:
                lengths[index] = len(token)
            elif _BYTE_TOKEN.fullmatch(token):
                lengths[index] = 1
            else:
                lengths[index] = len(self.decode([prefix, index]).encode()) - prefix_bytes
        return lengths

    @cached_property
    def _ids_by_code_point(self) -> np.ndarray | None:
        """Returns a character tokenizer's id for each code point, or -1; None for any other tokenizer.

        Characters are encoded through this table because the library drops unknown ones silently.
        """
        inner = self._inner
        characters = {token: index for token, index in self.vocabulary.items() if token != END_OF_TEXT}
        if inner.pre_tokenizer or inner.normalizer or any(len(token) != 1 for token in characters):
            return None
        table = np.full(sys.maxunicode + 1, -1, dtype=np.int32)
        table[[ord(token) for token in characters]] = list(characters.values())
        return table

    @staticmethod
    def _encode_characters(text: str, table: np.ndarray) -> np.ndarray:
        code_points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), dtype=np.uint32)
        ids = table[code_points].astype(np.int64)
        unknown = dict.fromkeys(text[position] for position in np.flatnonzero(ids < 0))
        names = ", ".join(f"{json.dumps(char, ensure_ascii=False)} (U+{ord(char):04X})" for char in list(unknown)[:5])
        require(
            not unknown,
            f"The vocabulary has no character {names}: the text it was made from had none. "
            "Leave it out, or train with the bpe tokenizer, which takes any text.",
        )
        return ids
