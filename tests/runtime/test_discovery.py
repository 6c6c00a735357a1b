"""Finding backends and their devices."""

import os

import numpy as np
import pytest

import numdnn
from numdnn._runtime import discovery, registry

NAMES = "import numdnn; print(*numdnn.backends())"
CARDS = """
    kinds = ("card",)

    class Card(backend.Device):
        allocate = copy = None

        def __init__(self, index):
            self.name, self.model = f"card:{index}", __name__

    def devices(self, cards=(Card(0), Card(1))):
        return cards
"""


def reasons(name):
    return [entry.reason for entry in registry.entries() if entry.found.name == name]


def test_a_plugin_sits_beside_the_others(plugin, normal, monkeypatch, capsys):
    x = normal(3)
    numdnn.activation(x, "relu")
    numdnn.add_backend_path(plugin("toy"))  # The plan made above is dropped.
    monkeypatch.setenv("NUMDNN_LOG", "1")
    numdnn.transform(numdnn.activation(x, "relu"))
    chosen = [line.rpartition(" ")[2] for line in capsys.readouterr().err.splitlines() if " -> " in line]
    assert chosen[0] == "plugin_toy/only" and "plugin_toy/only" not in chosen[1:]


def test_the_reference_is_used_only_when_named(plugin, monkeypatch):
    assert "reference" not in numdnn.backends()
    monkeypatch.setenv("NUMDNN_BACKENDS", "toy")
    numdnn.add_backend_path(plugin("toy"))
    assert list(numdnn.backends()) == ["toy"]
    with pytest.raises(numdnn.DeviceError, match="cpu: not named in NUMDNN_BACKENDS"):
        numdnn.softmax(np.ones(3))


def test_a_backend_is_not_offered_a_field_that_it_does_not_know(plugin, normal):
    numdnn.add_backend_path(plugin("toy", 'understands = {"softmax": "x y"}'))
    with numdnn.options(backend="toy"):
        assert numdnn.softmax(np.zeros(2)).tolist() == [0.5, 0.5]
        with pytest.raises(numdnn.UnsupportedError, match="toy: does not understand log"):
            numdnn.log_softmax(normal(2))


def test_the_first_of_a_name_wins(plugin, monkeypatch):
    added, variable, system = (plugin("toy", package=f"toy_{place}") for place in ("added", "variable", "system"))
    monkeypatch.setattr(discovery, "SYSTEM_DIRECTORY", str(system))
    monkeypatch.setenv("NUMDNN_BACKEND_PATH", str(variable))
    assert type(numdnn.backends()["toy"]).__module__ == "toy_variable"
    numdnn.add_backend_path(added)
    assert type(numdnn.backends()["toy"]).__module__ == "toy_added"
    assert reasons("toy") == ["", *[f"shadowed by the one in {added}"] * 2]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"source": "raise RuntimeError('no luck')"}, "RuntimeError: no luck"),
        ({"source": "raise SystemExit('no card')"}, "SystemExit: no card"),
        ({"source": "class Backend: pass"}, "not a numdnn.backend.Backend"),
        ({"body": "understands = None"}, "TypeError"),
        ({"body": "understands = backend.Families('no_such_package')"}, "full name of a package"),
        ({"body": "understands = backend.Families('.algorithms')"}, "full name of a package"),
        ({"body": "understands = backend.Families('math')"}, "full name of a package"),
        ({"body": "priority = 'high'"}, "TypeError"),
        ({"group": "numdnn.backends.v2"}, "written for numdnn.backends.v2"),
    ],
)
def test_a_broken_plugin_stops_no_other(options, reason, plugin):
    numdnn.add_backend_path(plugin("broken", **options))
    assert "broken" not in numdnn.backends() and "cpu" in numdnn.devices()
    assert reason in reasons("broken")[0]


def test_the_working_directory_is_never_searched(plugin, python):
    folder = plugin("toy")
    assert "toy" in python(NAMES, NUMDNN_BACKEND_PATH=folder)
    assert "toy" not in python(NAMES, cwd=folder, NUMDNN_BACKEND_PATH=os.pathsep.join(["", ".", ""]))
    assert "toy" not in python(f"import sys; sys.path.append({str(folder)!r}); {NAMES}", cwd=folder)


def test_a_device_is_listed_once_and_identical_cards_stay_two(plugin):
    numdnn.add_backend_path(plugin("one", CARDS))
    numdnn.add_backend_path(plugin("two", CARDS))
    assert [name for name in numdnn.devices() if name.startswith("card")] == ["card:0", "card:1"]


def test_a_backends_own_functions(plugin):
    numdnn.add_backend_path(plugin("toy", "def functions(self): return {'answer': lambda: 42}"))
    assert numdnn.backends()["toy"].function("answer")() == 42
    with pytest.raises(numdnn.ArgumentError, match=r"name='question'.*\['answer'\]"):
        numdnn.backends()["toy"].function("question")


def test_a_backend_path_must_be_a_folder(tmp_path):
    with pytest.raises(numdnn.ArgumentError, match="is not a folder"):
        numdnn.add_backend_path(tmp_path / "absent")
