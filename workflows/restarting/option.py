"""Reads ``--restarts``, before the slow imports."""

import os

from ...core.errors import require
from ..checking.plan import PLAN_VARIABLE
from ..command.process import Parser


def split_restarts(args: list[str]) -> tuple[int, list[str]]:
    """Returns how many restarts a fit may have, and its other arguments."""
    parser = Parser(prog="litrig fit", add_help=False, allow_abbrev=False)
    parser.add_argument("--restarts", type=int, default=0)
    known, rest = parser.parse_known_args(args)
    require(known.restarts >= 0, f"--restarts must be 0 or more, not {known.restarts}.")
    only_prints = any(arg == "-h" or arg.startswith("--print_config") or arg.endswith("help") for arg in _flags(rest))
    # `litrig check` kills the command on purpose, and starts it again itself.
    return 0 if only_prints or PLAN_VARIABLE in os.environ else known.restarts, rest


def _flags(args: list[str]) -> list[str]:
    return [arg.partition("=")[0] for arg in args if arg.startswith("-")]
