"""NUMDNN_LOG: a line on standard error for each problem planned and each kernel compiled."""

import os
import sys


def is_logging() -> bool:
    return os.environ.get("NUMDNN_LOG", "").strip().lower() not in ("", "0", "false", "no", "off")


def log(message: str) -> None:
    if is_logging():
        print(f"numdnn: {message}\n", end="", file=sys.stderr)  # One write, as several processes may share a log.
