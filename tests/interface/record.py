"""The interface that the docs show, as lines of text. `python -m tests.interface.record` updates the files here."""

import argparse
import ast
import dataclasses
import importlib
import inspect
import itertools
import re
import sys
from pathlib import Path

import numdnn
from numdnn import _cli, _config, _ops, testing
from numdnn.backend import ENTRY_POINT_GROUP, Problem, problems
from numdnn.backend.problem import family_of, fields_of, problem_kinds

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
FRAMEWORKS = {
    "torch": ["numdnn.torch", "numdnn.torch.functional"],
    "jax": ["numdnn.jax"],
    "paddle": ["numdnn.paddle"],
    "onnx": ["numdnn.onnx", "numdnn.onnx.backend"],
}
PARTS = ["core", *FRAMEWORKS]
# A family's module shows its problems, the types of their fields, and these. The rest serves numdnn's own backends.
SHOWN = """
    ConvBackwardInput.phases Transform.is_copy Line Lines Lines.parse Resampling Resampling.readers Resampling.rulers
    Ruler Ruler.of readers MAX_TERMS RANGES ROUNDER Rescale GATES REMEMBERED Chain.link Chain.then MapEach.maps
"""


class _Text(str):
    __repr__ = str.__str__


def _default(value):
    """Defaults that are not plain data count by their type, since their text may hold an address."""
    if value is inspect.Parameter.empty or type(value) in (type(None), bool, int, float, str, tuple):
        return value
    return _Text(type(value).__name__.strip("_"))


def _call(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    plain = [p.replace(annotation=p.empty, default=_default(p.default)) for p in parameters]
    return f"{name}{inspect.Signature(plain)}"


def _class(name, kind):
    yield from (f"{name} is a {base.__name__}" for base in kind.__bases__ if issubclass(kind, Exception))
    if kind is testing.Case:  # Programs pick cases from the table, and make none.
        yield from (f"{name}.name", f"{name}.op")
    elif dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        yield _call(name, kind)
    elif not issubclass(kind, Exception):
        yield from (f"{name}.{field}" for field in inspect.get_annotations(kind) if not field.startswith("_"))
    if inspect.isabstract(kind):  # A new abstract method would break every subclass.
        yield f"{name} requires {', '.join(sorted(kind.__abstractmethods__))}"
    if issubclass(kind, Problem) and kind is not Problem and "op" in vars(kind):
        yield f"{name} is the op {kind.op}"
        yield f"{name} prints {' '.join(field.name for field in dataclasses.fields(kind))}"
    if kind is Problem:
        yield from (f"{name}.op", f"{name}.outputs")
    private = [
        base for base in kind.__mro__[1:] if base.__module__.startswith("numdnn._") and not issubclass(base, Problem)
    ]
    for member, value in (item for owner in (kind, *private) for item in vars(owner).items()):
        is_private = member.startswith("_") or ":meta private:" in (value.__doc__ or "")
        if not is_private and member not in (*inspect.get_annotations(kind), "op", "outputs"):
            is_method = inspect.isroutine(value) and callable(getattr(kind, member))
            yield _call(f"{name}.{member}", getattr(kind, member)) if is_method else f"{name}.{member}"


def _module(name):
    module = importlib.import_module(name)
    own = (
        n for n, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__ and n[0] != "_"
    )
    constants = re.findall(r"^([A-Z]\w*) = ", inspect.getsource(module), re.MULTILINE)
    for public in getattr(module, "__all__", [*own, *constants]):
        value, full = getattr(module, public), f"{name}.{public}"
        yield _call(full, value) if inspect.isroutine(inspect.unwrap(value)) else full
        if inspect.isclass(value):
            yield from _class(full, value)


def _family(family):
    name = f"{problems.__name__}.{family}"
    shown = {kind.__name__ + member for kind in problem_kinds().values() for member in ("", ".flops")}
    shown.update(SHOWN.split())
    return (line for line in _module(name) if re.split("[ (]", line.removeprefix(f"{name}."))[0] in shown)


def _commands():
    (commands,) = (a for a in _cli._parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or [f"<{action.dest}>"]:
                if not isinstance(action, argparse._HelpAction):
                    yield f"command numdnn {name} {flag}" + " VALUE" * bool(action.option_strings and action.nargs != 0)
                    yield from (f"command numdnn {name} {flag} {choice}" for choice in action.choices or ())


def _revisions():
    """A backend that names a revision is given all that it holds, so nothing may be added to one."""
    for family in {family_of(kind) for kind in problem_kinds().values()}:
        kinds = sorted((op, kind) for op, kind in problem_kinds().items() if family_of(kind) == family)
        dates = {field.metadata.get("since", kind.since) for _, kind in kinds for field in dataclasses.fields(kind)}
        for revision in dates:
            known = (f"{op}: {names}" for op, kind in kinds if (names := fields_of(kind, revision)))
            yield f"revision {revision} of {family} has exactly {'; '.join(known)}"


def _core():
    for name in ("numdnn", "numdnn.testing", "numdnn.backend"):
        yield from _module(name)
    for family in _ops.families("problems"):
        yield from _family(family)
    yield from _revisions()
    yield from _commands()
    for source in ROOT.glob("numdnn*/**/*.py"):
        yield from (f"variable {name}" for name in re.findall(r'"(NUMDNN_\w+)"', source.read_text("utf-8")))
    yield from (f"configuration key {key}" for key in _config._KEYS)
    yield f"entry point group {ENTRY_POINT_GROUP}"
    for name in ("cpu", "cuda"):
        functions = numdnn.backends()[name].functions()
        yield from (_call(f"backends.{name}.function.{key}", value) for key, value in functions.items())


def current(part):
    return sorted(set(_core() if part == "core" else (line for name in FRAMEWORKS[part] for line in _module(name))))


def _is_stored(line):
    return any(words in line for words in (" prints ", " is the op ", "configuration key "))


def _name(promise):
    """The word by which the changelog knows it."""
    first, *rest = promise.split()
    if first == "command":
        return [word for word in rest[1:3] if not word.startswith("<")][-1]
    if first == "revision":
        return rest[2]  # The family.
    return (first if "." in first else rest[-1]).rpartition(".")[2]


def unannounced(lost, changelog=None):
    """The lost promises that no upgrade step in the changelog names. Stored data must open, so none excuses that.

    The text of a problem is no longer needed once the problem itself is gone: a record's lines for it are passed over.
    """
    if changelog is None:
        changelog = "".join(page.read_text("utf-8") for page in ROOT.glob("CHANGELOG.md"))
    sections = (section.partition("\n") for section in re.split(r"^#+ ", changelog, flags=re.MULTILINE))
    entries = (f"{heading} {entry}" for heading, _, body in sections for entry in re.split(r"\n(?=[-|\n])", body))
    steps = " ".join(entry for entry in entries if "upgrad" in entry.lower())
    named = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]*)`", steps))))
    stored = {promise for promise in lost if _is_stored(promise) and promise.split()[0] not in lost}
    return sorted(promise for promise in lost if promise in stored or _name(promise) not in named)


def recorded(part):
    return (HERE / f"{part}.txt").read_text("utf-8").splitlines()


def promises(lines):
    """What callers may rely on. A new optional parameter adds a promise, and any other change loses one."""
    return {promise for line in lines for promise in _promises(line)}


def broken(before, after):
    """The promises of some lines that others lack. A call may come to need fewer arguments."""
    now = promises(after)
    needs = {name: set(rest.split(", ")) for name, found, rest in (p.partition(" needs ") for p in now) if found}

    def needs_no_more(name, _, rest):
        return name in needs and needs[name] <= {"nothing", *rest.split(", ")}

    return {p for p in promises(before) - now if " needs " not in p or not needs_no_more(*p.partition(" needs "))}


def _promises(line):
    if " prints " in line:  # A tuning record knows a problem by its text, so its fields must keep their order.
        name, _, *fields = line.split()
        yield from (f"{name} prints {a} before {b}" for a, b in itertools.combinations(fields, 2))
        return
    name, is_call, parameters = line.partition("(")
    yield name
    if is_call:
        arguments = ast.parse(f"def f({parameters}: ...").body[0].args
        positional = [*arguments.posonlyargs, *arguments.args]
        defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults + arguments.kw_defaults
        named = dict(zip((a.arg for a in [*positional, *arguments.kwonlyargs]), defaults, strict=True))
        yield f"{name} needs {', '.join(key for key, default in named.items() if default is None) or 'nothing'}"
        yield from (f"{name} takes {a.arg} at {index}" for index, a in enumerate(positional))
        yield from (f"{name} takes {a.arg} by name" for a in [*arguments.args, *arguments.kwonlyargs])
        yield from (f"{name} has {key}={ast.unparse(default)}" for key, default in named.items() if default)


if __name__ == "__main__":
    for part in PARTS:
        lines, before = current(part), recorded(part)
        if lost := unannounced(broken(before, lines)):
            sys.exit("keep these, or give their upgrade steps in CHANGELOG.md:\n" + "\n".join(lost))
        (HERE / f"{part}.txt").write_text("\n".join(lines) + "\n", "utf-8")
