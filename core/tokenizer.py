"""Turns text into token ids and back. Every tokenizer is stored in the format of the `tokenizers` library."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from .errors import UserError, first_line, require
from .files import read_json

#: The target at a position that the loss ignores, as in PyTorch's cross_entropy.
IGNORE = -100
END_OF_TEXT = "<|endoftext|>"
#: The usual names of an end token, in order of preference, for a tokenizer that does not say which is its own.
_SEPARATORS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
#: The files beside a tokenizer.json in which transformers names the end token.
_CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_MAX_VOCAB_SIZE = 10_000_000
#: SentencePiece's token for one raw byte.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")


class Tokenizer:
    """Wraps a tokenizer of the `tokenizers` library. It never truncates, pads or adds special tokens.

    Args:
        definition: The text of a tokenizer.json.
        end_token: The name of its end token. By default the one with a usual name, and a special one if there is any.
        markers: Read a control token's name in a text, such as </s>, as that token. By default it is text.
    """

    def __init__(self, definition: str, end_token: str | None = None, markers: bool = False) -> None:
        self.definition = definition
        self.markers = markers
        self._inner = tokenizers.Tokenizer.from_str(definition)
        self._inner.no_truncation()
        self._inner.no_padding()
        self.vocabulary: dict[str, int] = self._inner.get_vocab()
        self.vocab_size = max(self.vocabulary.values()) + 1
        #: The ids of the special tokens.
        self.special = sorted(index for index, token in self._inner.get_added_tokens_decoder().items() if token.special)
        usual = sorted(self._usual_end_tokens(), key=lambda index: index not in self.special)
        #: The id of the token between two documents, if there is one.
        self.separator = self.vocabulary.get(end_token or "", usual[0] if usual else None)

    def _usual_end_tokens(self) -> list[int]:
        return [self.vocabulary[name] for name in _SEPARATORS if name in self.vocabulary]

    @property
    def usage(self) -> dict[str, Any]:
        """What a prepared folder or a checkpoint records beside the definition, for :meth:`stored`."""
        return {"separator": self.separator, "markers": self.markers}

    @classmethod
    def stored(cls, definition: str, record: Mapping[str, Any]) -> "Tokenizer":
        """Rebuilds a tokenizer from its ``usage``. A record without one is of data that was made by text rules 1."""
        tokenizer = cls(definition, markers=bool(record.get("markers")))
        if "separator" in record:
            tokenizer.separator = record["separator"]
        else:
            tokenizer.follow_first_rules()
        return tokenizer

    def follow_first_rules(self) -> None:
        """Text rules 1 took the first usual name as the separator, and read markers unless by characters."""
        self.separator = next(iter(self._usual_end_tokens()), None)
        self.markers = self._ids_by_code_point is None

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
    def train_words(cls, texts: Iterable[str], vocab_size: int, apart: str = "") -> "Tokenizer":
        """Trains BPE with RoBERTa's special tokens, in which a word has the same tokens wherever it stands.

        To that end it drops all whitespace but line ends, so it suits a model that reads text and does not write it.
        The characters ``apart``, as the inside of a regular expression's [], are each a word of their own.
        """
        word = rf"[{apart}]|[^\W{apart}]+" if apart else r"\w+"
        words = pre_tokenizers.Split(tokenizers.Regex(word + r"|\n+|[^\w\s]+"), "removed", invert=True)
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
    def from_file(cls, path: Path) -> "Tokenizer":
        """Loads a tokenizer file. Of a tokenizer.json, the files beside it may say which is the end token."""
        definition = path.read_text(encoding="utf-8")
        if path.name != "tokenizer.json":
            return cls(definition)
        meta, *configs = (read_json(path.with_name(name)) for name in ("meta.json", *_CONFIG_FILES))
        if isinstance(meta, dict) and str(meta.get("kind")).startswith("litrig-") and "separator" in meta:
            return cls.stored(definition, {"separator": meta["separator"]})
        named = next(filter(None, (config.get("eos_token") for config in configs)), None)
        return cls(definition, named["content"] if isinstance(named, dict) else named)

    @classmethod
    def find(cls, name: str) -> "Tokenizer":
        """Loads a tokenizer file, a folder with a tokenizer.json, or the tokenizer of a model on the Hub."""
        path = Path(name).expanduser()
        try:
            file = path / "tokenizer.json" if path.is_dir() else path
            if file.exists() or path.suffix == ".json":
                return cls.from_file(file)
            if not path.exists():
                from huggingface_hub import errors, hf_hub_download

                with contextlib.suppress(errors.RemoteEntryNotFoundError):
                    file = Path(hf_hub_download(name, "tokenizer.json"))
                    for config in _CONFIG_FILES:
                        with contextlib.suppress(errors.EntryNotFoundError):
                            hf_hub_download(name, config)
                    return cls.from_file(file)
            # Older models, CodeBERT among them, have only the files from which transformers makes one.
            from transformers import AutoTokenizer

            converted: Any = AutoTokenizer.from_pretrained(path if path.exists() else name, trust_remote_code=False)
            require(len(converted) > len(converted.all_special_ids), "it has no tokenizer files")
            return cls(converted.backend_tokenizer.to_str(), converted.eos_token)
        except Exception as error:  # the tokenizers library raises a bare Exception
            raise UserError(
                f"Cannot load the tokenizer {name}: {first_line(error)}. "
                "Give char, bpe, a tokenizer.json file, or the Hub name of a model that has one."
            ) from error

    def encode(self, text: str, markers: bool | None = None) -> np.ndarray:
        """Returns the ids (tokens,), as int64. ``markers`` stands in for the tokenizer's own setting."""
        return self.encode_all([text], markers)[0]

    def encode_all(self, texts: Sequence[str], markers: bool | None = None) -> list[np.ndarray]:
        """Encodes several texts, in parallel."""
        markers = self.markers if markers is None else markers
        if self._ids_by_code_point is not None:
            return [self._encode_by_table(text, self._ids_by_code_point, markers) for text in texts]
        self._inner.encode_special_tokens = not markers
        encodings = self._inner.encode_batch_fast(list(texts), add_special_tokens=False)
        encoded = [np.array(encoding.ids, dtype=np.int64) for encoding in encodings]
        return encoded if markers else list(map(self._with_markers_spelled, encoded))

    @cached_property
    def control(self) -> dict[int, str]:
        """The names, by id, of the tokens that no text stands for: the special ones and the separator."""
        ids = {*self.special, self.separator} - {self._unknown, None}
        return {index: name for name, index in self.vocabulary.items() if index in ids}

    @cached_property
    def _unknown(self) -> int | None:
        model = json.loads(self.definition)["model"]
        return self.vocabulary.get(model.get("unk_token"), model.get("unk_id"))

    @cached_property
    def _is_control(self) -> np.ndarray:
        return np.isin(np.arange(self.vocab_size), list(self.control))

    def _with_markers_spelled(self, ids: np.ndarray) -> np.ndarray:
        """A vocabulary may also list a control token as an ordinary piece, and then the library still yields it."""
        if not self._is_control[ids].any():
            return ids
        parts = (self.spelled(self.control[index]) if index in self.control else [index] for index in ids.tolist())
        return np.array([index for part in parts for index in part], dtype=np.int64)

    def spelled(self, text: str) -> list[int]:
        """Returns ids that write a text a character at a time."""
        ids: list[int | None] = []
        for character in text:
            names = [character] if character in self.vocabulary else [f"<0x{byte:02X}>" for byte in character.encode()]
            ids += [self.vocabulary.get(name, self._unknown) for name in names]
        require(
            None not in ids, f"The tokenizer cannot write {text} as text. If it is meant as a token, give --markers."
        )
        return [index for index in ids if index is not None]

    def marker_in(self, text: str) -> str | None:
        """Returns the name of a control token that stands in the text, if any does."""
        found = self._marker_pattern.search(text) if self.control else None
        return found[0] if found else None

    @cached_property
    def _marker_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.control.values())))

    def encode_with_offsets(self, text: str) -> tuple[list[int], np.ndarray]:
        """Returns the ids, and the character offsets (2, tokens) at which they start and end.

        A special token's name, such as <mask>, is encoded as ordinary text.
        """
        self._inner.encode_special_tokens = True
        encoding = self._inner.encode(text, add_special_tokens=False)
        return encoding.ids, np.array(encoding.offsets, dtype=np.int64).reshape(-1, 2).T.copy()

    def decode(self, ids: Sequence[int]) -> str:
        return self._inner.decode(list(ids), skip_special_tokens=False)

    def decoder_after(self, ids: Sequence[int]) -> Callable[[int], str]:
        """Returns a function that takes the ids after these one by one, and returns the text that each completes."""
        stream = decoders.DecodeStream(ids=list(ids), skip_special_tokens=False)

        def step(index: int) -> str:
            nonlocal stream
            try:
                return stream.step(self._inner, index) or ""
            except Exception:  # a bare one, if a stray byte has turned the characters before it into something else
                stream = decoders.DecodeStream(skip_special_tokens=False)
                return "\ufffd"

        return step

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

    def _encode_by_table(self, text: str, table: np.ndarray, markers: bool) -> np.ndarray:
        if not markers or self.separator is None:
            return self._encode_characters(text, table)
        documents = [self._encode_characters(document, table) for document in text.split(END_OF_TEXT)]
        return np.concatenate([np.append(ids, self.separator) for ids in documents])[:-1]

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
