"""Writes the pages that come from the code: reference.md from the docstrings, and support.md from the case table.
It also writes the stubs that show type checkers the names which numdnn finds at run time.

Run `python docs/generate.py` with numdnn, PyTorch and onnx installed.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numdnn
from numdnn import _ops, testing
from numdnn._ops import registry
from numdnn._runtime.choosing import proposals
from numdnn.backend import Candidate, Problem
from numdnn.testing._calls import calls_of

MODULES = ("numdnn", "numdnn.torch", "numdnn.onnx", "numdnn.testing", "numdnn.backend")
TARGETS = {"cpu": ("haswell",), "cuda": ("sm_75", "sm_80", "sm_90a")}

_BACKWARD = "(dy: Any, saved: Any, needs: Any = None, *, out: Any = None, accumulate: bool = False) -> Any: ..."

_REFERENCE = """\
# Reference

`docs/generate.py` writes this page from the docstrings. [The interface](api.md) has the conventions that
the functions share. `numdnn.torch.functional` has [PyTorch's signatures](pytorch.md#functional), and
`numdnn.jax` and `numdnn.paddle` have [the core's](interop.md)."""

_SUPPORT = """\
# What is supported

`docs/generate.py` writes this page from the [case table](testing.md), so it shows what is tested."""

_OPS = """\
The dtypes and ranks are those of the first argument in the op's cases. The [limits](api.md#limits) are wider:
an op that has a gradient takes all four float types."""

_ALGORITHMS = """\
These are the algorithms that each target proposes for those cases' forward passes, beside the copies that
odd layouts need. [CPU](cpu.md#algorithms) and [CUDA](cuda.md) describe them, and say which have run on hardware."""


def signature(function: Any) -> str:
    """Without annotations, which are mostly `Any`, and without `self`."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if p.name != "self"]))


def _own_text(value: Any) -> str:
    """A docstring, unless it is inherited, or is the one that a named tuple or a data class gets."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def _members(kind: type) -> Iterator[str]:
    if fields := [name for name in inspect.get_annotations(kind) if not name.startswith("_")]:
        yield "- Fields: " + ", ".join(f"`{name}`" for name in fields)
    private = [base for base in kind.__mro__[1:] if base.__module__.startswith("numdnn._")]
    for name, member in (item for owner in (*private, kind) for item in vars(owner).items()):
        if not name.startswith("_") and name not in fields and ":meta private:" not in _own_text(member):
            is_method = inspect.isroutine(member) and callable(getattr(kind, name))
            title = name + (signature(getattr(kind, name)) if is_method else "")
            text = " ".join(_own_text(member).split()) if hasattr(member, "__get__") else ""
            yield f"- `{title}`" + (f": {text}" if text else "")


def _entries(name: str) -> Iterator[str]:
    module = importlib.import_module(name)
    yield f"## {name}"
    yield _own_text(module).partition("\n")[0]
    for public in sorted(module.__all__, key=lambda public: (public[0].isupper(), public)):
        value = getattr(module, public)
        if inspect.isclass(value):
            yield from (f"### {public}", _own_text(value), "\n".join(_members(value)))
        elif inspect.isroutine(inspect.unwrap(value)):
            yield from (f"### {public}", f"`{public}{signature(value)}`", _own_text(value))


def reference() -> str:
    return _page([_REFERENCE, *(entry for name in MODULES for entry in _entries(name))])


def _algorithms(backend: str, target: str, problems: list[Problem]) -> str:
    device = numdnn.backends()[backend].offline_device(target)
    offers = (offer for problem in problems for offer in proposals(problem, device, backend))
    words = (offer.name.split("/")[:2] for offer in offers if isinstance(offer, Candidate))
    names = {"/".join(word for word in pair if not word[0].isdigit()) for pair in words}
    return _listed(f"`{name}`" for name in names) or "none"


def _problems(cases: list[testing.Case]) -> list[Problem]:
    problems = dict.fromkeys(problem for case in cases for problem in next(calls_of(case)).problems)
    return [p for p in problems if p.op == cases[0].op or p.op not in ("transform", "zero")] or list(problems)


def support() -> str:
    by_op: dict[str, list[testing.Case]] = {}
    for case in sorted(testing.cases(), key=lambda case: case.op):
        by_op.setdefault(case.op, []).append(case)
    targets = [(backend, target) for backend, names in TARGETS.items() for target in names]
    ops, algorithms = [["Op", "dtypes", "Ranks", "Arrays", "Gradients"]], [["Op", *(target for _, target in targets)]]
    for op, cases in by_op.items():
        ranks = _listed(str(len(next(iter(case.inputs.values())).shape)) for case in cases)
        entry = registry.entry(op)
        traits = [", ".join(names) or "none" for names in (entry.arrays, entry.gradients)]
        ops.append([f"`{op}`", _listed(case.dtype for case in cases), ranks, *traits])
        problems = _problems(cases)
        algorithms.append([f"`{op}`", *(_algorithms(*target, problems) for target in targets)])
    return _page([_SUPPORT, "## Ops", _OPS, _table(ops), "## Algorithms", _ALGORITHMS, _table(algorithms)])


def _listed(words: Iterable[str]) -> str:
    return ", ".join(sorted(set(words)))


def _table(rows: list[list[str]]) -> str:
    headings, *lines = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([headings, "|---" * len(rows[0]) + "|", *lines])


def _page(blocks: list[str]) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


def stubs() -> dict[Path, str]:
    package, heading = Path(numdnn.__file__).parent, "# Written by docs/generate.py.\n# ruff: noqa\n# fmt: off\n"
    lines = ["from typing import Any", "", "__version__: str", ""]
    for name in numdnn.__all__:
        if (value := getattr(numdnn, name)).__module__ == "numdnn" and inspect.isfunction(value):
            lines.append(f"def {name}{_BACKWARD}")
        else:
            home = {"Array": "numdnn._arrays.array"}.get(
                name, "numdnn._errors" if "Error" in name else value.__module__
            )
            lines.append(f"from {home} import {name} as {name}")
    problems = {
        package / f"backend/problems/{family}.pyi": f"{heading}from numdnn._ops.{family}.problems import *\n"
        for family in _ops.families("problems")
    }
    return {package / "__init__.pyi": heading + "\n".join(lines) + "\n", **problems}


if __name__ == "__main__":
    for path, text in stubs().items():
        path.write_text(text, "utf-8")
    for page in (reference, support):
        Path(__file__).with_name(f"{page.__name__}.md").write_text(page(), "utf-8")
