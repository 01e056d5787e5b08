"""Understands a record in any of the usual shapes as a chat, or as a text."""

import ast
import contextlib
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ....core.errors import UserError, require
from ....core.language.chat import Message

SHAPES = "messages, conversations, instruction with output, prompt with completion, or text"
_TURN_LISTS = ("messages", "conversations", "conversation")
#: The fields of a question, and those that may have its answer.
_PAIRS = {
    "instruction": ("output", "response", "completion", "answer"),
    "prompt": ("completion", "response", "answer", "output"),
    "question": ("answer", "response", "completion", "output"),
    "input": ("output", "response", "completion", "answer"),
}
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}
_NO_TOOLS = "It has tools or calls of them, which litrig does not train on."


def field_name(label: object) -> str:
    return str(label).strip().lower()


def has_shape(names: Collection[str]) -> bool:
    """Returns whether these fields can make an example."""
    has_pair = any(question in names and set(answers) & set(names) for question, answers in _PAIRS.items())
    return has_pair or any(name in names for name in (*_TURN_LISTS, "text"))


def is_message(value: object) -> bool:
    names = set(map(field_name, value)) if isinstance(value, Mapping) else set()
    return bool(names & {"role", "from"} and names & {"content", "value", "tool_calls"})


class _Fields(dict[str, Any]):
    """A record's or a message's values that are not empty, by lower-case name. Each is removed when it is used."""

    def __init__(self, record: Mapping[Any, Any]) -> None:
        fields = {field_name(name): value for name, value in record.items()}
        #: These include the empty ones, which a table of several shapes has for the others.
        self.names = list(fields)
        super().__init__({name: value for name, value in fields.items() if not _is_empty(name, value)})

    def first_of(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self), None)

    def take_text(self, name: str | None) -> str:
        return _text(self.pop(name, None), name) if name else ""


def understand(record: object, ignored: set[str]) -> list[Message] | str:
    """Returns a record's chat, or its text, and adds the fields that it did not use to ``ignored``.

    The result is empty if the record has no question or text. An error says what is wrong with "it".
    """
    if isinstance(record, list) and record and all(map(is_message, record)):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise UserError(f"It is no object with {SHAPES}.")
    fields = _Fields(record)
    require(has_shape(fields.names), f"It has the fields {', '.join(fields.names) or 'none'}, and needs {SHAPES}.")
    require(not fields.first_of(("tools", "functions")), _NO_TOOLS)
    questions = [name for name, answers in _PAIRS.items() if set(answers).intersection(fields.names)]
    if name := fields.first_of(_TURN_LISTS):
        messages = _messages(fields.pop(name), name, ignored)
    elif name := fields.first_of(questions):
        messages = _exchange(fields, name, ignored)
    else:
        if answer := fields.first_of(_PAIRS["prompt"]):
            has_question = set(questions).intersection(fields.names)
            require(has_question, f"It has text and {answer}. If the text is the question, name it prompt.")
            return []
        text = fields.take_text("text")
        ignored.update(fields)
        return text
    system = fields.take_text(fields.first_of(("system", "system_prompt")))
    if system and not any(message["role"] == "system" for message in messages):
        messages.insert(0, Message(role="system", content=system))
    ignored.update(fields)
    return messages


def _is_empty(name: str, value: object) -> bool:
    is_empty_list = value == [] or (value == "[]" and name in (*_TURN_LISTS, "history", "tools", "functions"))
    return value is None or value == "" or is_empty_list or (isinstance(value, float) and math.isnan(value))


def _text(value: object, name: str) -> str:
    if isinstance(value, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in value):
        return "".join(_text(part.get("text"), name) for part in value)
    require(isinstance(value, str | int | float | None), f"Its {name} is not text.")
    # Scraped JSON has halves of surrogate pairs, which no encoding can store.
    return "" if value is None else str(value).replace("\r\n", "\n").encode(errors="replace").decode()


def _parsed(value: Any) -> Any:
    """A cell of a CSV file holds a list as JSON or, if pandas wrote it, as Python or NumPy prints it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(re.sub(r"}\r?\n {", "}, {", value.strip()))
    return value


def _is_turn_list(value: Any) -> bool:
    turns = _parsed(value)
    return isinstance(turns, list) and bool(turns) and all(map(is_message, turns))


def _messages(value: Any, name: str, ignored: set[str]) -> list[Message]:
    require(_is_turn_list(value), f"Its {name} is no list of objects with role and content, or with from and value.")
    return [_message(_Fields(turn), ignored) for turn in _parsed(value)]


def _message(fields: _Fields, ignored: set[str]) -> Message:
    role = field_name(fields.take_text(fields.first_of(("role", "from"))))
    has_calls = fields.first_of(("tool_calls", "function_call"))
    require(not has_calls and role not in ("tool", "function", "function_call", "observation"), _NO_TOOLS)
    require(role in _ROLES, f"It has the role {role!r}, which is none of {', '.join(_ROLES)}.")
    message = Message(role=_ROLES[role], content=fields.take_text(fields.first_of(("content", "value"))))
    if fields.pop("weight", None) == 0:
        message["scored"] = False
    ignored.update(fields)
    return message


def _exchange(fields: _Fields, question: str, ignored: set[str]) -> list[Message]:
    """Returns the chat of a question and its answer, either of which may be a list of messages."""
    answer = fields.first_of(_PAIRS[question])
    # Beside a plain question, an answer that looks like messages is the JSON that the model should write.
    if _is_turn_list(fields[question]):
        messages = [message | {"scored": False} for message in _messages(fields.pop(question), question, ignored)]
        has_turns = answer and _is_turn_list(fields[answer])
    else:
        parts = [fields.take_text(name) for name in (question, "input", "context", "passage")]
        messages = _history(fields.pop("history", []))
        messages.append(Message(role="user", content="\n\n".join(filter(None, parts))))
        has_turns = answer and isinstance(fields[answer], list) and _is_turn_list(fields[answer])
    if answer and has_turns:
        return messages + _messages(fields.pop(answer), answer, ignored)
    return [*messages, Message(role="assistant", content=fields.take_text(answer))]


def _history(value: Any) -> list[Message]:
    """Returns the earlier turns of Alpaca's shape, which are pairs of a question and its answer."""
    pairs = _parsed(value)
    are_pairs = isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)
    require(are_pairs, "Its history is no list of pairs of a question and its answer.")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [Message(role=role, content=_text(text, "history")) for role, text in turns]
