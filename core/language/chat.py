"""Turns chats into tokens through a model's own template, and finds the tokens of the answers."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import tokenizers
from tokenizers import normalizers

from ..errors import UserError, first_line, require
from ..files import digest
from ..tokenizer import Tokenizer
from .model_files import ModelFiles, loading

# Unicode reserves these three for a program's internal use.
#: Stands inside a control token's name in a user's text, so that the tokenizer does not recognize it.
_GUARD = "\ufdd0"
#: These stand around an answer, to show where the template puts it.
_OPEN, _CLOSE = "\ufdd1", "\ufdd2"
_RESERVED = re.compile(f"[{_GUARD}{_OPEN}{_CLOSE}]")
#: In an answer these are meant as tokens, where the tokenizer has them. They end no turn.
_THINKING = ("<think>", "</think>")
#: Some templates write today's date, which would give a run that resumes tomorrow other data.
_DATE_FIELDS = {"Y": "2024", "y": "24", "m": "12", "b": "Dec", "B": "December", "d": "10", "a": "Tue", "A": "Tuesday"}
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format | replace('%-', '%')"
    + "".join(
        f" | replace('%{code}', '{value}')" for code, value in (_DATE_FIELDS | dict.fromkeys("HMS", "00")).items()
    )
    + " }}{% endmacro %}{{ '' }}"
)
#: For a model that has no template. START stands for the tokens with which its texts begin.
_PLAIN_TEMPLATE = (
    "{{ START }}{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)


class Message(TypedDict):
    #: system, user or assistant.
    role: str
    content: str
    #: False for an answer that is only context.
    scored: NotRequired[bool]


class TokenPrompt(NamedTuple):
    """A prompt that is tokenized already, with any template applied."""

    ids: list[int]
    text: str


class Encoded(NamedTuple):
    ids: np.ndarray
    #: For each token, whether it is of an answer or is its end token.
    scored: np.ndarray
    #: Whether the template has kept every message. Some drop a system message, or an earlier answer's reasoning.
    is_whole: bool


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("scored", True) and bool(message["content"].strip())


class ChatTemplate:
    """A pretrained model's tokenizer, with the way in which it writes chats.

    Args:
        auto: What transformers' ``AutoTokenizer`` has loaded.
    """

    def __init__(self, auto: Any) -> None:
        self.auto = auto
        self.tokenizer = Tokenizer(auto.backend_tokenizer.to_str(), auto.eos_token)
        require(
            self.tokenizer.separator is not None,
            "The tokenizer has no end token. Name its eos_token in tokenizer_config.json.",
        )
        auto.eos_token = auto.eos_token or self.tokenizer.decode([self.tokenizer.separator or 0])
        probe = auto.backend_tokenizer.encode("a")
        #: The ids with which the model's texts begin.
        self.start_ids: list[int] = probe.ids[: [*probe.sequence_ids, 0].index(0)]
        #: Whether the template is the model's own.
        self.is_own = bool(auto.chat_template)
        if not self.is_own:
            start = "".join(auto.convert_ids_to_tokens(self.start_ids))
            auto.chat_template = _PLAIN_TEMPLATE.replace("START", json.dumps(start))
        self.text: str = auto.get_chat_template()

    @classmethod
    def load(cls, name: str, revision: str | None = None) -> "ChatTemplate":
        """Loads that of a model on the Hub or in a folder."""
        from transformers import AutoTokenizer

        files = ModelFiles.find(name, revision)
        has_files = files.commit or any(files.folder.glob("*token*")) or any(files.folder.glob("vocab*"))
        require(has_files, f"{name} has no tokenizer files. Give a transformers model; of a run, give its export.")
        with loading(name):
            auto: Any = AutoTokenizer.from_pretrained(**files.arguments)
            require(len(auto) > len(auto.all_special_ids), f"{name} has no tokenizer files.")
            require(hasattr(auto, "backend_tokenizer"), f"{name} has no tokenizer of the tokenizers library.")
            return cls(auto)

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the vocabulary and the template, whichever version of the libraries has read them."""
        facts = [sorted(self.tokenizer.vocabulary.items()), self.text, self.tokenizer.separator, self.start_ids]
        return digest(json.dumps(facts).encode())

    def encode(self, messages: Sequence[Message], markers: bool = False) -> Encoded:
        """Returns a chat's tokens, up to the end token of its last answer. ``markers`` is as for a Tokenizer."""
        messages = self._guarded(messages, markers)
        text = self._render(messages)
        spans = self._answer_spans(messages, text)
        is_whole = all(message["content"].strip() in text for message in messages)
        # Whatever follows is scored nowhere. Without an end token, the model would never learn to stop.
        end_token = self._end_token.match(text, spans[-1][1])
        text = text[: end_token.end()] if end_token else text[: spans[-1][1]] + self.auto.eos_token
        ids, starts, ends = self._tokens(text)
        scored = np.zeros(len(ids), dtype=bool)
        for start, end in spans:
            end_token = self._end_token.match(text, end)
            scored |= (ends > start) & (starts < (end_token.end() if end_token else end))
        scored[0] = False  # nothing predicts it
        return Encoded(ids, scored, is_whole)

    def encode_prompt(self, messages: Sequence[Message], markers: bool = False) -> list[int]:
        """Returns the tokens after which the model writes the next answer."""
        return self._tokens(self._render(self._guarded(messages, markers), add_generation_prompt=True))[0].tolist()

    @cached_property
    def end_ids(self) -> set[int]:
        """The tokens that end an answer. Some templates end the last one otherwise than those before it."""
        ids, scored, _ = self.encode([Message(role=role, content="a") for role in ("user", "assistant") * 2])
        last_scored = ids[scored & ~np.append(scored[1:], False)].tolist()
        return {index for index in last_scored if index in self._control} | {self.tokenizer.separator or 0}

    def marker_in(self, message: Message) -> str | None:
        """Returns the name of a control token that stands in the message and is read as text, if any does."""
        names = self._control_name.findall(message["content"])
        return next((name for name in names if not _is_meant(name, message)), None)

    @cached_property
    def _control(self) -> dict[int, str]:
        """The special tokens, and those other added ones that the template writes, by id."""
        added = self.auto.backend_tokenizer.get_added_tokens_decoder()
        written = self.text + self._render([Message(role=role, content=".") for role in ("user", "assistant")])
        own = {
            index: token.content for index, token in added.items() if token.content.strip() and token.content in written
        }
        return self.tokenizer.control | own

    @cached_property
    def _control_name(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self._control.values(), key=len, reverse=True))))

    @cached_property
    def _end_token(self) -> re.Pattern[str]:
        return re.compile(rf"\s*(?:{self._control_name.pattern})")

    def _guarded(self, messages: Sequence[Message], markers: bool) -> list[Message]:
        def guarded(message: Message) -> str:
            has_text = isinstance(message, dict) and all(
                isinstance(message.get(key), str) for key in ("role", "content")
            )
            require(has_text, "Each message must be a dict with a role and a content, both of them text.")
            text = _RESERVED.sub("\ufffd", message["content"].encode(errors="replace").decode())
            if markers:
                return text
            return self._control_name.sub(
                lambda name: name[0] if _is_meant(name[0], message) else _GUARD.join(name[0]), text
            )

        return [
            {**message, "content": content} for message, content in zip(messages, map(guarded, messages), strict=True)
        ]

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool = False) -> str:
        turns = [{"role": message["role"], "content": message["content"]} for message in messages]
        try:
            return self.auto.apply_chat_template(
                turns,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                chat_template=_FIXED_DATE + self.text,
            )
        except Exception as error:  # a template may raise anything
            raise UserError(f"The model's chat template refuses it: {first_line(error)}.") from error

    @cached_property
    def _answer_header(self) -> str:
        """What the template writes to ask for an answer."""
        question = [Message(role="user", content="a")]
        plain, asking = self._render(question), self._render(question, add_generation_prompt=True)
        header = asking.removeprefix(plain) if asking.startswith(plain) else ""
        # Some open a thinking block for the model there, and write none before a given answer.
        answered = self._render([*question, Message(role="assistant", content="a")])
        return header if header in answered else header.partition(_THINKING[0])[0]

    def _answer_spans(self, messages: Sequence[Message], text: str) -> list[tuple[int, int]]:
        """Returns where each answer starts and ends in the rendered text.

        An answer starts where generation would, so it includes what the template puts before its first word.
        """
        count = sum(map(is_answer, messages))
        require(count, "It has no answer.")
        # A template that cuts a thinking block off an answer's front would cut the opening mark too.
        for opening in (_OPEN, "") if self._answer_header else (_OPEN,):
            marked = self._render(
                [_marked(message, opening) if is_answer(message) else message for message in messages]
            )
            parts = re.split(f"[{_OPEN}{_CLOSE}]", marked)
            if "".join(parts) == text and len(parts) == count * len(opening + _CLOSE) + 1:
                break
        else:
            raise UserError(
                "The model's chat template changes the answers, so that they cannot be found in its output."
            )
        marks = np.cumsum([len(part) for part in parts[:-1]]).reshape(count, -1).tolist()
        spans: list[tuple[int, int]] = []
        for answer in marks:
            header = (
                text.rfind(self._answer_header, spans[-1][1] if spans else 0, answer[0]) if self._answer_header else -1
            )
            start = header + len(self._answer_header)
            # Other turns lie between, if the header that was found is of an answer which is not scored.
            is_own_header = header >= 0 and not any(name in text[start : answer[0]] for name in self._turn_ends)
            require(is_own_header or opening, "The model's chat template does not show where an answer starts.")
            spans.append((start if is_own_header else answer[0], answer[-1]))
        return spans

    @cached_property
    def _turn_ends(self) -> list[str]:
        """The control tokens that the template writes between a question and its answer's header."""
        text = self._render([Message(role="user", content=_CLOSE)]).partition(_CLOSE)[2]
        return self._control_name.findall(text)

    @cached_property
    def _guarded_tokenizer(self) -> tokenizers.Tokenizer:
        """Drops the guards once it has looked for control tokens, so the text gets the tokens that it has anywhere."""
        inner = tokenizers.Tokenizer.from_str(self.tokenizer.definition)
        inner.no_truncation()
        inner.no_padding()
        inner.post_processor = None  # it would trim the offsets
        inner.normalizer = normalizers.Sequence([normalizers.Replace(_GUARD, ""), *filter(None, [inner.normalizer])])
        return inner

    def _tokens(self, text: str) -> np.ndarray:
        """Returns the ids, and the offsets at which they start and end: (3, tokens)."""
        encoding = self._guarded_tokenizer.encode(text, add_special_tokens=False)
        tokens = []
        for index, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            name = self._control.get(index)
            # Some control tokens are looked for after the text is normalized, or are also ordinary pieces.
            is_users_text = name is not None and text[start:end].strip() != name.strip()
            ids = self.tokenizer.spelled(text[start:end].replace(_GUARD, "")) if is_users_text else [index]
            tokens += [(one, start, end) for one in ids]
        return np.array(tokens, dtype=np.int64).reshape(-1, 3).T


def _is_meant(marker: str, message: Message) -> bool:
    return marker in _THINKING and message["role"] == "assistant"


def _marked(message: Message, opening: str) -> Message:
    """Puts the marks inside the blanks around an answer, which a template may trim."""
    content = message["content"]
    before, answer, after = content.partition(content.strip())
    return message | {"content": before + opening + answer + _CLOSE + after}
