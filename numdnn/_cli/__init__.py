"""The command line.

Each module here that has `add_arguments(parser)` and `run(arguments) -> int` is a command of its
name, and its docstring is the help. All are imported at the start, so they import slow things late.
"""

from __future__ import annotations

import argparse
import importlib
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence

from .. import Error, __version__

_WRONG_USAGE = 2
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # As a shell reports SIGINT and SIGPIPE.


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    words = list(sys.argv[1:] if argv is None else argv)
    arguments, others = parser.parse_known_args(words)
    if arguments.command is None:
        parser.parse_args(words)
        parser.exit(_WRONG_USAGE, parser.format_help())
    if others:  # Such as an input after an option. Only a command's own parser can take them in any order.
        words.remove(arguments.command)
        arguments = arguments.parser.parse_intermixed_args(words, argparse.Namespace(command=arguments.command))
    prefix = f"numdnn {arguments.command}:"
    warnings.formatwarning = lambda message, *_, **__: f"{prefix} warning: {message}\n"  # Without a line of source.
    try:
        status = arguments.run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again as it exits.
        return _BROKEN_PIPE
    except (Error, OSError) as error:
        print(f"{prefix} {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="numdnn", description="Deep-learning primitives as Numba kernels.")
    parser.add_argument("--version", action="version", version=f"numdnn {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for found in pkgutil.iter_modules(__path__):
        module = importlib.import_module(f".{found.name}", __name__)
        if hasattr(module, "add_arguments") and hasattr(module, "run"):
            text = module.__doc__ or ""
            command = commands.add_parser(
                found.name,
                help=text.partition("\n")[0],
                description=text,
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
            module.add_arguments(command)
            command.set_defaults(run=module.run, parser=command)
    return parser
