"""A function's digest follows all that a compiler would read."""

from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

from numdnn.backend import fingerprint

SOURCE = """
def helper(x, shift=1):
    return x * 2 + shift if x else helper(1)

def make(scale):
    def kernel(x):
        return helper(x) * scale + OFFSET + settings.tile + table[0] + library.step(x) + (lambda: 7)()
    return kernel
"""


def digest(old="", new="", scale=3.0, step="x + 1", **changes):
    library = ModuleType("library")
    exec(f"def step(x): return {step}", vars(library))
    names = {"OFFSET": 0.0, "settings": SimpleNamespace(tile=4, unused=object()), "table": np.arange(2000)}
    names |= {"library": library, "__name__": "plug_in", **changes}
    exec(SOURCE.replace(old, new), names)
    return fingerprint(SimpleNamespace(py_func=names["make"](scale)))


def test_equal_functions_agree():
    assert digest() == digest() == digest("def make", "# A comment.\ndef make", unrelated=5)


@pytest.mark.parametrize(
    "change",
    [
        {"old": "* scale", "new": "/ scale"},
        {"old": "x * 2", "new": "x * 3"},
        {"old": "shift=1", "new": "shift=2"},
        {"old": "lambda: 7", "new": "lambda: 8"},
        {"scale": 3},
        {"scale": np.float32(3)},
        {"step": "x + 2"},
        {"OFFSET": -0.0},
        {"settings": SimpleNamespace(tile=8)},
        {"table": np.where(np.arange(2000) == 1000, 0, np.arange(2000))},
    ],
    ids=lambda change: "-".join(change),
)
def test_any_change_shows(change):
    assert digest(**change) != digest()
