"""Understands a record in any of the usual shapes as a chat, or as a text."""

import ast
import contextlib
import json
import math
from collections.abc import Collection, Mapping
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
    return isinstance(value, Mapping) and bool({"role", "from"} & set(map(field_name, value)))


def understand(record: object) -> list[Message] | str:
    """Returns a record's chat, or its text. An error says what is wrong with "it"."""
    if isinstance(record, list) and record and all(map(is_message, record)):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise UserError(f"It is no object with {SHAPES}.")
    fields = {field_name(name): value for name, value in record.items()}
    require(has_shape(fields), f"It has the fields {', '.join(fields) or 'none'}, and needs {SHAPES}.")
    # A table of several shapes has empty cells for the others.
    given = {name: value for name, value in fields.items() if not _is_empty(value)}
    require(not given.keys() & {"tools", "functions"}, _NO_TOOLS)
    if name := next((name for name in _TURN_LISTS if name in given), None):
        messages = _messages(given[name], name)
    elif name := next((name for name in _PAIRS if name in given and fields.keys() & set(_PAIRS[name])), None):
        messages = _exchange(given, name)
    else:
        answers = given.keys() & {answer for names in _PAIRS.values() for answer in names}
        require("text" in given or not answers, "It has an answer and no question.")
        return _text(given.get("text"), "text")
    if "system" in given and not any(message["role"] == "system" for message in messages):
        messages.insert(0, Message(role="system", content=_text(given["system"], "system")))
    return messages


def _is_empty(value: object) -> bool:
    return value is None or value in ("", [], "[]") or (isinstance(value, float) and math.isnan(value))


def _text(value: object, name: str) -> str:
    if _is_empty(value) and value != "[]":
        return ""
    if isinstance(value, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in value):
        return "".join(_text(part.get("text"), name) for part in value)
    require(isinstance(value, str | int | float), f"Its {name} is not text.")
    # Scraped JSON has halves of surrogate pairs, which no encoding can store.
    return str(value).replace("\r\n", "\n").encode(errors="replace").decode()


def _parsed(value: Any) -> Any:
    """A cell of a CSV file holds a list as JSON or, if pandas wrote it, as Python prints it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value.strip())
    return value


def _is_turn_list(value: Any) -> bool:
    turns = _parsed(value)
    return isinstance(turns, list) and bool(turns) and all(map(is_message, turns))


def _messages(value: Any, name: str) -> list[Message]:
    require(_is_turn_list(value), f"Its {name} is no list of objects with role and content, or with from and value.")
    return list(map(_message, _parsed(value)))


def _message(turn: Mapping[str, Any]) -> Message:
    fields = {field_name(name): value for name, value in turn.items()}
    role = field_name(fields.get("role") or fields.get("from"))
    has_calls = fields.get("tool_calls") or fields.get("function_call")
    require(not has_calls and role not in ("tool", "function", "function_call", "observation"), _NO_TOOLS)
    require(role in _ROLES, f"It has the role {role!r}, which is none of {', '.join(_ROLES)}.")
    require(fields.keys() & {"content", "value"}, f"A message of its {role} has no content.")
    content = fields["content"] if fields.get("content") is not None else fields.get("value")
    message = Message(role=_ROLES[role], content=_text(content, "content"))
    return message | {"scored": False} if fields.get("weight") == 0 else message


def _exchange(given: Mapping[str, Any], question_field: str) -> list[Message]:
    """Returns the chat of a question and its answer, either of which may be a list of messages."""
    question = given[question_field]
    answer_field = next((name for name in _PAIRS[question_field] if name in given), None)
    answer = given[answer_field] if answer_field else ""
    if _is_turn_list(question):
        messages = [message | {"scored": False} for message in _messages(question, question_field)]
    else:
        details = [name for name in ("input", "context") if name in given and name != question_field]
        content = "\n\n".join(_text(given[name], name) for name in (question_field, *details))
        messages = [*_history(given.get("history", [])), Message(role="user", content=content)]
    if _is_turn_list(answer):
        return messages + _messages(answer, "answer")
    return [*messages, Message(role="assistant", content=_text(answer, answer_field or "answer"))]


def _history(value: Any) -> list[Message]:
    """Returns the earlier turns of Alpaca's shape, which are pairs of a question and its answer."""
    pairs = _parsed(value)
    are_pairs = isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs)
    require(are_pairs, "Its history is no list of pairs of a question and its answer.")
    turns = (turn for pair in pairs for turn in zip(("user", "assistant"), pair, strict=True))
    return [Message(role=role, content=_text(text, "history")) for role, text in turns]
