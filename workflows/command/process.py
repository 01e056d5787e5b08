"""What makes the verbs a command: a parser that raises our own errors, and the exit status. It imports no torch."""

import argparse
import errno
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from ...core import stop
from ...core.errors import RunError, UserError, first_line, is_out_of_memory, summary
from ...core.options import spelled_as
from ...core.secrets import redact

_WAIT_FOR_RANK_0_SECONDS = 10


class Parser(argparse.ArgumentParser):
    """Leaves out the options that were not given, so that the defaults stand in one place: the functions."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See: {self.prog} --help")

    def parse_options(self, args: list[str]) -> dict[str, Any]:
        """Returns the given options by name, with the ``verb`` among them."""
        known, unknown = self.parse_known_args(_with_run_dir_first(args))
        options = vars(known)
        if unknown:
            # argparse would point to the help of the whole command, and not to the verb's.
            command = " ".join(filter(None, (self.prog, options.get("verb"), options.get("kind"))))
            raise UserError(f"unrecognized arguments: {' '.join(unknown)}. See: {command} --help")
        return options


def _with_run_dir_first(args: list[str]) -> list[str]:
    """Reads ``VERB --run_dir RUN`` as ``VERB RUN``, since that is how the user has just named the run to fit."""
    parser = Parser(prog=f"litrig {''.join(args[:1])}", add_help=False, allow_abbrev=False)
    parser.add_argument("--run_dir", default=None)
    known, rest = parser.parse_known_args(args)
    return [*rest[:1], known.run_dir, *rest[1:]] if known.run_dir else args


@spelled_as("flags")
def exit_status_of(command: Callable[[], int]) -> int:
    """Runs the command. An error whose cause is known becomes one line on stderr, with no traceback."""
    try:
        return command()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except UserError as error:
        _print_error(str(error))
        return 2
    except RunError as error:
        _print_error(str(error))
        return 1
    except Exception as error:
        if _is_bad_path(error):
            _print_error(f"{first_line(error)}. Give another path, or mend this one.")
            return 2
        if is_out_of_memory(error) and summary(error) != first_line(error):  # a fit has added the cure
            _print_error(summary(error))
            return 1
        text = "".join(traceback.format_exception(error))
        if redact(text) == text:
            raise
        # Python's own traceback would show the credential.
        print(redact(text), end="", file=sys.stderr)
        return 1


def _is_bad_path(error: Exception) -> bool:
    if isinstance(error, PermissionError | NotADirectoryError | IsADirectoryError | FileExistsError):
        return True
    return isinstance(error, OSError) and error.errno in (errno.EROFS, errno.ENAMETOOLONG, errno.ELOOP)


def _print_error(message: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0" and stop.LAUNCHER_VARIABLE in os.environ:
        # Rank 0 usually has the same error to report, and Lightning would kill it as soon as this rank failed.
        # If it has, this process ends with it, during the wait.
        time.sleep(_WAIT_FOR_RANK_0_SECONDS)
    print(f"litrig: {redact(message)}", file=sys.stderr)
