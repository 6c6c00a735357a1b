"""Imports go one way, and the interface is light."""

import ast
import graphlib
import inspect
import re
from fnmatch import fnmatchcase
from pathlib import Path

import pytest

import numdnn

ROOT = Path(__file__).parents[1]

# From the bottom up. A module imports only from its own layer and those below it.
LAYERS = {
    "numdnn": [
        "_errors _log _config _numbers _ops.__init__",
        "backend _arrays.host _ops.*.__init__ _ops.*.problems",
        "_ops.*.reference _ops.elementwise.activations _ops.elementwise.evaluation",
        "_runtime.reference",
        "_runtime.state _runtime.discovery _runtime.registry",
        "_arrays",
        "_runtime",
        "_ops",
        "_graph _integration __init__",
        "language testing _ops.*.bounds _ops.*.*cases _ops.*.calls torch jax paddle onnx",
        "_bench",
        "_cli __main__",
    ],
    "numdnn_cpu": [
        "system processor variants encoding skeletons.geometry skeletons.*.geometry ops.*.geometry",
        "compiler",
        "language",
        "loader workers openmp program",
        "workers_kernels skeletons.indexing skeletons.*.kernels",
        "ops.*.*kernels",
        "device launch standalone language.launching",
        "skeletons",
        "ops",
        "__init__",
    ],
    "numdnn_cuda": [
        "target driver context pool nvjitlink assembler tensor_map arguments kernel",
        "skeletons.blocking skeletons.*.*geometry skeletons.*.fragments ops.*.*geometry",
        "compiler",
        "launch replay gpu device offline",
        "language",
        "skeletons.*.*kernels",
        "ops.*.*kernels",
        "skeletons",
        "ops",
        "__init__",
    ],
}
# Imports that a function makes when it is called, of a module that builds on its own.
DEFERRED = {
    "numdnn": set(),
    "numdnn_cpu": set(),
    "numdnn_cuda": {("kernel", "compiler.codegen")},  # Only a cache miss loads Numba.
}

# What each part may not import.
RULES = {
    "numdnn": r"(numba|llvmlite|cuda|nvidia|pytest|numdnn_cpu|numdnn_cuda|numdnn\._cpu|numdnn\._cuda)\b",
    "numdnn_cpu": r"numdnn_(cpu|cuda)\b|numdnn\.(?!backend\b|\w*Error\b)",
    "numdnn_cuda": r"numdnn_(cpu|cuda)\b|numdnn\.(?!backend\b|\w*Error\b)",
}


def nodes_that_run(node):
    if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from nodes_that_run(child)


def imports(path, relative=True, walk=ast.walk):
    """The full name of all that a file imports, as it loads or later."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (relative or not node.level):
            base = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)


def longest(name, known):
    """The longest of `known` that is `name` or a package of it."""
    return max((other for other in known if f"{name}.".startswith(f"{other}.")), key=len, default=None)


def entry_for(package, module, entries):
    """The most exact of the entries, which may be globs, that is the module or a package of it."""
    name = f"{module}.__init__" if (ROOT / package / module.replace(".", "/")).is_dir() else module
    return max((entry for entry in entries if fnmatchcase(f"{name}.", f"{entry}.*")), key=len)


def graph_of(package, walk=ast.walk):
    """Each module, and the package's others that it imports."""
    paths = {
        ".".join(path.relative_to(ROOT / package).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / package).rglob("*.py")
    }
    names = {module: [name.partition(".") for name in imports(path, walk=walk)] for module, path in paths.items()}
    return {
        module: {longest(rest, paths) or "__init__" for top, _, rest in names[module] if top == package} - {module}
        for module in paths
    }


@pytest.mark.parametrize("package", LAYERS)
def test_imports_go_down_the_layers(package):
    heights = {name: height for height, layer in enumerate(LAYERS[package]) for name in layer.split()}
    graph = graph_of(package)
    height = {module: heights[entry_for(package, module, heights)] for module in graph}
    upward = {(module, other) for module in graph for other in graph[module] if height[other] > height[module]}
    assert upward <= DEFERRED[package]


@pytest.mark.parametrize("package", LAYERS)
def test_no_other_imports_make_a_cycle(package):
    graph, at_load = graph_of(package, nodes_that_run), graph_of(package, ast.iter_child_nodes)
    for module, other in DEFERRED[package]:
        assert other not in at_load[module]
        graph[module].remove(other)
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


@pytest.mark.parametrize("package", LAYERS)
def test_nothing_is_stored_as_a_pickle(package):
    """Loading one runs code. Numba's own cache is made of them."""
    for path in (ROOT / package).rglob("*.py"):
        assert not [name for name in imports(path) if re.search(r"pickle|^(marshal|shelve|dill)\b", name)], path
        assert not re.search(r"\b(cache|allow_pickle)=True", path.read_text("utf-8")), path


@pytest.mark.parametrize("part", RULES)
def test_parts_keep_apart(part):
    """A backend imports its own modules relatively, since the core's wheel carries it under another name."""
    paths, in_core = (ROOT / part).rglob("*.py"), part.partition("/")[0] == "numdnn"
    found = [(str(path.relative_to(ROOT)), name) for path in paths for name in imports(path, relative=in_core)]
    assert found and not [(path, name) for path, name in found if re.match(RULES[part], name)]


@pytest.mark.parametrize("package", ["numdnn_cpu", "numdnn_cuda"])
def test_only_a_compiler_has_private_names_of_numba(package):
    """A language writes its instructions with llvmlite's public builder."""
    paths = [path for path in (ROOT / package).rglob("*.py") if path.parent.name != "compiler"]
    found = {(path, name) for path in paths for name in imports(path) if name.startswith(("numba", "llvmlite"))}
    found -= {(path, "llvmlite.ir") for path in paths if path.parent.name == "language"}
    public = r"numba(\.(njit|cuda|types(\.\w+)?|u?int\d+|float\d+))?"
    assert found and not [(path, name) for path, name in found if not re.fullmatch(public, name)]


def test_the_reference_shares_no_formula_with_the_kernels():
    paths = [*ROOT.glob("numdnn/_ops/*/reference.py"), ROOT / "numdnn/_ops/elementwise/activations.py"]
    formulas = r"numdnn\.backend\.(formula|elementary|Elementary|activations)\b"
    assert not [(path, name) for path in paths for name in imports(path) if re.match(formulas, name)]


def test_an_op_loads_only_its_own_family_and_nothing_that_tests_it(python):
    loaded = python("import sys, numdnn; numdnn.softmax; print(*sys.modules)").split()
    assert sorted(name for name in loaded if re.fullmatch(r"numdnn\._ops\.\w+\.\w+", name)) == [
        "numdnn._ops.elementwise.mapping",  # Copies and activations, which any call may need.
        "numdnn._ops.elementwise.problems",
        "numdnn._ops.softmax.functions",
        "numdnn._ops.softmax.problems",
    ]


def test_importing_loads_no_compiler_framework_or_backend(python):
    loaded = python("import sys, numdnn, numdnn.testing; print(*{name.partition('.')[0] for name in sys.modules})")
    assert not {"numba", "llvmlite", "torch", "pytest", "ml_dtypes", "numdnn_cpu", "numdnn_cuda"} & set(loaded.split())


def test_a_cpu_op_does_not_start_the_gpu_driver(python):
    program = """
        import sys
        opened = []
        sys.addaudithook(lambda event, arguments: event == "ctypes.dlopen" and opened.append(str(arguments[0])))
        import numpy, numdnn
        numdnn.activation(numpy.ones(3, "float32"), "relu")
        print([name for name in opened if "libcuda" in name])
    """
    assert python(program) == "[]"


def test_public_names_are_listed_and_documented():
    modules = {"backend", "language", "testing", "torch", "jax", "paddle", "onnx"}
    assert {name for name in dir(numdnn) if name[0] != "_"} - modules == set(numdnn.__all__)
    members = [getattr(numdnn.Array, name) for name in dir(numdnn.Array) if name[0] != "_"]
    assert all(thing.__doc__ for thing in (*members, *(getattr(numdnn, name) for name in numdnn.__all__)))


@pytest.mark.parametrize("name", [name for name in numdnn.__all__ if inspect.isfunction(getattr(numdnn, name))])
def test_every_parameter_is_documented(name):
    """As a line `name: meaning`, of the function or, if many functions share it, of the package."""
    function = getattr(numdnn, name)
    lines = re.findall(r"^(\w+(?:, \w+)*): ", f"{inspect.getdoc(function)}\n{numdnn.__doc__}", re.MULTILINE)
    assert set(inspect.signature(function).parameters) <= set(", ".join(lines).split(", "))
