"""Measure numdnn against its peers, and keep the rows in this machine's result file."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

SUITES = ("compiled", "training", "inference", "layers", "drawn", "first_guess", "overheads")


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("command", choices=(*SUITES, "report"), help="each has its own --help")
    name = parser.parse_args(words[:1]).command
    module = importlib.import_module(f"benchmarks.{name}")
    if name == "report":
        return module.main(words[1:])
    from benchmarks import harness  # It needs PyTorch, which a report does not.

    return harness.run(name, module, words[1:])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
