"""The triples of Python source, from its syntax tree, each with the place of its head."""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.util import decode_source
from itertools import accumulate

from ....core.errors import UserError, first_line
from .chunks import Fact

RELATIONS = (
    *("calls", "declares", "instantiates", "contains", "has_type", "has_field"),
    *("has_parameter", "inherits", "returns", "imported_from", "imports", "flows_to"),
)
_LITERAL_TYPES = {
    **{ast.List: "list", ast.ListComp: "list", ast.Dict: "dict", ast.DictComp: "dict"},
    **{ast.Set: "set", ast.SetComp: "set", ast.Tuple: "tuple", ast.JoinedStr: "str"},
}
_DEFINED_NAME = re.compile(r"(?:async[\s\\]+)?(?:def|class)[\s\\]+(\w+)")
_CLASS_NAME = re.compile(r"_*[A-Z]")
Span = tuple[int, int]


def source_text(content: bytes) -> str:
    """The error's text, here and in :func:`parse`, is the cause alone."""
    try:
        return decode_source(content)
    except (SyntaxError, ValueError, LookupError) as error:
        raise UserError(f"it does not decode ({first_line(error)})") from error


def parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise UserError(f"it does not parse ({first_line(error).replace('<unknown>, ', '')})") from error


def python_facts(text: str, relations: Sequence[str] = RELATIONS) -> list[Fact]:
    facts: dict[object, Fact] = {}
    for head, relation, tail, at in _Reader(text).read(parse(text)):
        key = head, relation, tail
        facts.setdefault(key, Fact(*head, relations.index(relation), tail, at, key))
    return list(facts.values())


def _name(node: ast.AST | None) -> str | None:
    """What an expression is called: ``c`` for ``a.b.c``, ``a.c(x)`` and ``c[int]``."""
    while isinstance(node, ast.Call | ast.Subscript | ast.Await):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def _type_of(value: ast.AST | None) -> str | None:
    if isinstance(value, ast.Constant):
        return None if value.value is None else type(value.value).__name__
    name = _name(value) if isinstance(value, ast.Call) else None
    return name if name and _CLASS_NAME.match(name) else _LITERAL_TYPES.get(type(value))


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Tuple | ast.List):
        return [target for part in node.elts for target in _targets(part)]
    return [node] if isinstance(node, ast.Name | ast.Attribute) else []


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self._lines = text, text.split("\n")
        self._line_starts = [0, *accumulate(len(line) + 1 for line in self._lines)]
        self._encoded = lru_cache(4)(lambda number: self._lines[number].encode())

    def _place(self, line: int, column: int) -> int:
        """The tree counts columns in UTF-8 bytes."""
        if not self._lines[line - 1].isascii():
            column = len(self._encoded(line - 1)[:column].decode(errors="ignore"))
        return self._line_starts[line - 1] + column

    def _start(self, node: ast.AST) -> int:
        return self._place(node.lineno, node.col_offset)  # type: ignore[attr-defined]

    def _last(self, node: ast.AST, name: str) -> Span:
        """The span of the name with which a node ends."""
        end = self._place(node.end_lineno, node.end_col_offset)  # type: ignore[attr-defined]
        return end - len(name), end

    def read(self, tree: ast.Module) -> Iterator[tuple[Span, str, str, int]]:
        # With a stack of our own, because a long chain of operators is a very deep tree.
        stack: list[tuple[ast.AST, Span | None, Span | None]] = [(tree, None, None)]
        while stack:
            node, function, owner = stack.pop()
            for head, relation, tail, where in self._statements(node, function, owner):
                if head and tail:
                    yield head, relation, tail, self._start(where)
            if isinstance(node, ast.ClassDef):
                function, owner = None, self._defined(node)
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                function = self._defined(node)
            stack += [(child, function, owner) for child in reversed(list(ast.iter_child_nodes(node)))]

    def _defined(self, node: ast.AST) -> Span | None:
        match = _DEFINED_NAME.match(self.text, self._start(node))
        return match.span(1) if match else None

    def _statements(
        self, node: ast.AST, function: Span | None, owner: Span | None
    ) -> Iterator[tuple[Span | None, str, str | None, ast.AST]]:
        """``function`` and ``owner`` are the names of the innermost function and class around the node."""
        match node:
            case ast.ClassDef():
                yield function or owner, "contains", node.name, node
                yield from ((self._defined(node), "inherits", _name(base), base) for base in node.bases)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                yield function or owner, "contains", node.name, node
                yield self._defined(node), "returns", _name(node.returns), node
                given = node.args
                for one in filter(
                    None, [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
                ):
                    yield self._defined(node), "has_parameter", one.arg, one
                    yield (self._start(one), self._start(one) + len(one.arg)), "has_type", _name(one.annotation), one
            case ast.Call() if name := _name(node):
                yield function, "instantiates" if _CLASS_NAME.match(name) else "calls", name, node
            case ast.Return():
                yield function, "returns", _name(node.value), node
            case ast.Import() | ast.ImportFrom():
                yield from self._imports(node)
            case ast.Assign() | ast.AnnAssign():
                yield from self._assignments(node, function, owner)

    def _imports(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[Span, str, str | None, ast.AST]]:
        """A file does not name itself, so the statement's first word stands for it."""
        keyword = self._start(node), self._start(node) + len("import" if isinstance(node, ast.Import) else "from")
        for alias in node.names:
            yield keyword, "imports", alias.name if isinstance(node, ast.Import) else node.module, alias
            if isinstance(node, ast.ImportFrom) and alias.name != "*":
                yield self._last(alias, alias.asname or alias.name), "imported_from", node.module, alias

    def _assignments(
        self, node: ast.Assign | ast.AnnAssign, function: Span | None, owner: Span | None
    ) -> Iterator[tuple[Span | None, str, str | None, ast.AST]]:
        wholes = node.targets if isinstance(node, ast.Assign) else [node.target]
        parts = list(ast.walk(node.value)) if node.value else []
        callees = {part.func for part in parts if isinstance(part, ast.Call)}
        used = {part.id: part for part in reversed(parts) if isinstance(part, ast.Name) and part not in callees}
        for target in (target for whole in wholes for target in _targets(whole)):
            name = _name(target) or ""
            if isinstance(target, ast.Name):
                yield (function, "declares", name, target) if function else (owner, "has_field", name, target)
            elif isinstance(target, ast.Attribute) and _name(target.value) == "self":
                yield owner, "has_field", name, target
            if target in wholes:
                kind = _name(node.annotation) if isinstance(node, ast.AnnAssign) else _type_of(node.value)
                yield self._last(target, name), "has_type", kind, target
            for source, place in used.items():
                if source not in ("self", name) and self.text.startswith(source, self._start(place)):
                    yield self._last(place, source), "flows_to", name, place
