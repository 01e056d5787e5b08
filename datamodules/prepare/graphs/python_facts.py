"""Extracts triples from the syntax tree of Python source, each with the position of its head in the text."""

import ast
import re
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from importlib.util import decode_source
from itertools import accumulate
from typing import NamedTuple

from ....core.errors import UserError, first_line
from .chunks import Fact

#: A relation's index here is its id in prepared data. docs/graph-data.md says what each means.
RELATIONS = (
    "calls",
    "declares",
    "instantiates",
    "contains",
    "has_type",
    "has_field",
    "has_parameter",
    "inherits",
    "returns",
    "imported_from",
    "imports",
    "flows_to",
)
_LITERAL_TYPES: dict[type, str] = {
    ast.List: "list",
    ast.ListComp: "list",
    ast.Dict: "dict",
    ast.DictComp: "dict",
    ast.Set: "set",
    ast.SetComp: "set",
    ast.Tuple: "tuple",
    ast.JoinedStr: "str",
}
_DEFINED_NAME = re.compile(r"(?:async[\s\\]+)?(?:def|class)[\s\\]+(\w+)")
_CLASS_NAME = re.compile(r"_*[A-Z]")

#: The start and the end of a name, in characters.
Span = tuple[int, int]
_LocatedNode = ast.stmt | ast.expr | ast.arg | ast.alias


class _Scope(NamedTuple):
    """The names of the innermost function and of the innermost class around a node."""

    function: Span | None = None
    cls: Span | None = None


class _Triple(NamedTuple):
    """A candidate triple, which is dropped if it has no head or no tail."""

    head: Span | None
    relation: str
    tail: str | None
    stated_by: _LocatedNode


def source_text(content: bytes) -> str:
    """Decodes source as Python does. An error gives only the cause, for the list of skipped files."""
    try:
        return decode_source(content)
    except (SyntaxError, ValueError, LookupError) as error:
        raise UserError(f"it does not decode ({first_line(error)})") from error


def parse(text: str) -> ast.Module:
    """Returns the syntax tree. An error gives only the cause, as in :func:`source_text`."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        cause = first_line(error)
        if isinstance(error, SyntaxError) and error.lineno is not None:
            cause = f"{error.msg} (line {error.lineno})"
        raise UserError(f"it does not parse ({cause})") from error


def python_facts(text: str, relations: Sequence[str] = RELATIONS) -> list[Fact]:
    """Returns each distinct triple of a module once, with its relation as an index into ``relations``."""
    extractor = _Extractor(text)
    facts: dict[tuple[Span, str, str], Fact] = {}
    for head, relation, tail, stated_by in extractor.triples(parse(text)):
        if head and tail:
            key = (head, relation, tail)
            facts.setdefault(key, Fact(*head, relations.index(relation), tail, extractor.start_of(stated_by), key))
    return list(facts.values())


def _name_of(node: ast.AST | None) -> str | None:
    """Returns an expression's last name: ``c`` for ``a.b.c``, ``a.c(x)`` and ``c[int]``."""
    while isinstance(node, ast.Call | ast.Subscript | ast.Await):
        node = node.func if isinstance(node, ast.Call) else node.value
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None


def _type_of(value: ast.AST | None) -> str | None:
    """Returns the type of a literal, or the class that a call instantiates."""
    if isinstance(value, ast.Constant):
        return None if value.value is None else type(value.value).__name__
    name = _name_of(value) if isinstance(value, ast.Call) else None
    return name if name and _CLASS_NAME.match(name) else _LITERAL_TYPES.get(type(value))


def _unpacked(target: ast.AST) -> list[ast.expr]:
    """Returns the names and attributes in an assignment's target, such as ``a, (b, self.c)``."""
    if isinstance(target, ast.Tuple | ast.List):
        return [single for part in target.elts for single in _unpacked(part)]
    return [target] if isinstance(target, ast.Name | ast.Attribute) else []


def _variables_read(value: ast.expr | None) -> dict[str, ast.Name]:
    """Returns the names that an expression reads and does not call, each with its outermost node."""
    nodes = list(ast.walk(value)) if value else []
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return {node.id: node for node in reversed(nodes) if isinstance(node, ast.Name) and node not in called}


class _Extractor:
    """Walks the syntax tree of one text, and turns its nodes' lines and columns into character positions."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._lines = text.split("\n")
        self._line_starts = [0, *accumulate(len(line) + 1 for line in self._lines)]
        self._line_bytes = lru_cache(4)(lambda index: self._lines[index].encode())

    def _position(self, line: int, column: int) -> int:
        # The tree counts columns in UTF-8 bytes.
        if not self._lines[line - 1].isascii():
            column = len(self._line_bytes(line - 1)[:column].decode(errors="ignore"))
        return self._line_starts[line - 1] + column

    def start_of(self, node: _LocatedNode) -> int:
        return self._position(node.lineno, node.col_offset)

    def _leading_name(self, node: _LocatedNode, name: str) -> Span:
        start = self.start_of(node)
        return start, start + len(name)

    def _trailing_name(self, node: _LocatedNode, name: str) -> Span:
        end = self._position(node.end_lineno, node.end_col_offset)  # type: ignore[arg-type]  # parsed nodes have ends
        return end - len(name), end

    def _defined_name(self, node: ast.stmt) -> Span | None:
        match = _DEFINED_NAME.match(self.text, self.start_of(node))
        return match.span(1) if match else None

    def triples(self, tree: ast.Module) -> Iterator[_Triple]:
        # The walk is not recursive, because a long chain of operators is a very deep tree.
        stack: list[tuple[ast.AST, _Scope]] = [(tree, _Scope())]
        while stack:
            node, scope = stack.pop()
            yield from self._triples_of(node, scope)
            if isinstance(node, ast.ClassDef):
                scope = _Scope(function=None, cls=self._defined_name(node))
            elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                scope = _Scope(function=self._defined_name(node), cls=scope.cls)
            stack += [(child, scope) for child in reversed(list(ast.iter_child_nodes(node)))]

    def _triples_of(self, node: ast.AST, scope: _Scope) -> Iterator[_Triple]:
        match node:
            case ast.ClassDef():
                yield _Triple(scope.function or scope.cls, "contains", node.name, node)
                for base in node.bases:
                    yield _Triple(self._defined_name(node), "inherits", _name_of(base), base)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                yield _Triple(scope.function or scope.cls, "contains", node.name, node)
                yield from self._signature(node)
            case ast.Call() if name := _name_of(node):
                yield _Triple(scope.function, "instantiates" if _CLASS_NAME.match(name) else "calls", name, node)
            case ast.Return():
                yield _Triple(scope.function, "returns", _name_of(node.value), node)
            case ast.Import() | ast.ImportFrom():
                yield from self._imports(node)
            case ast.Assign() | ast.AnnAssign():
                yield from self._assignments(node, scope)

    def _signature(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> Iterator[_Triple]:
        function = self._defined_name(node)
        yield _Triple(function, "returns", _name_of(node.returns), node)
        args = node.args
        for arg in filter(None, [*args.posonlyargs, *args.args, args.vararg, *args.kwonlyargs, args.kwarg]):
            yield _Triple(function, "has_parameter", arg.arg, arg)
            yield _Triple(self._leading_name(arg, arg.arg), "has_type", _name_of(arg.annotation), arg)

    def _imports(self, node: ast.Import | ast.ImportFrom) -> Iterator[_Triple]:
        # A module's own name is not in its text, so the statement's keyword is the head.
        for alias in node.names:
            if isinstance(node, ast.Import):
                yield _Triple(self._leading_name(node, "import"), "imports", alias.name, alias)
                continue
            yield _Triple(self._leading_name(node, "from"), "imports", node.module, alias)
            if alias.name != "*":
                yield _Triple(
                    self._trailing_name(alias, alias.asname or alias.name), "imported_from", node.module, alias
                )

    def _assignments(self, node: ast.Assign | ast.AnnAssign, scope: _Scope) -> Iterator[_Triple]:
        whole_targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        type_name = _name_of(node.annotation) if isinstance(node, ast.AnnAssign) else _type_of(node.value)
        variables = _variables_read(node.value)
        for target in (single for whole in whole_targets for single in _unpacked(whole)):
            name = _name_of(target) or ""
            if isinstance(target, ast.Name) and scope.function:
                yield _Triple(scope.function, "declares", name, target)
            elif isinstance(target, ast.Name) or (
                isinstance(target, ast.Attribute) and _name_of(target.value) == "self"
            ):
                yield _Triple(scope.cls, "has_field", name, target)
            # The parts of an unpacked value do not have the value's type.
            if target in whole_targets:
                yield _Triple(self._trailing_name(target, name), "has_type", type_name, target)
            for variable, read in variables.items():
                # The position of a name inside an f-string can be wrong before Python 3.12.
                if variable not in ("self", name) and self.text.startswith(variable, self.start_of(read)):
                    yield _Triple(self._trailing_name(read, variable), "flows_to", name, read)
