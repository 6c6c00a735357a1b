"""The case table, gathered from the `table()` of each family's `cases`.

A kernel costs about a second to compile for each dtype, layout, tile and activation other than a
clamp. So the table covers each pair of options and not their product, and it varies sizes, which
cost nothing, more freely than types.
"""

from __future__ import annotations

import functools
from fnmatch import fnmatchcase

from .._ops import families, part
from ._case import Case


def cases(pattern: str = "*") -> list[Case]:
    """The cases whose names match a glob, such as "depthwise/*" or "*float16*", or are of that family."""
    return [case for case in _table() if fnmatchcase(case.name, pattern) or case.name.startswith(f"{pattern}/")]


@functools.cache
def _table() -> list[Case]:
    return [case for family in families("cases") for case in part(family, "cases").table()]
