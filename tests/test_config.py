"""The configuration files."""

import json
import os
import warnings

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import numdnn
from numdnn import _config
from numdnn._cli import main

# Every later release must read this as it is.
SAMPLE = """\
# Für alle.
backend_path = ["/opt/backends", "~/backends"]
cache_limit_mib = 3

[priority]
cpu = 10
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_the_same_however_it_was_saved(encoding, newline, configure, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    file = configure(SAMPLE.replace("\n", newline).encode(encoding))
    assert _config.current() == _config.Config(
        [file], [], ["/opt/backends", "/home/user/backends"], {"cpu": 10}, 3 << 20
    )


def test_the_users_file_comes_before_the_systems(configure):
    configure('backend_path = "/system"\ncache_limit_mib = 1\npriority = {a = 1, b = 1}', system=True)
    configure('backend_path = "/user"\npriority.b = 2')
    config = _config.current()
    assert (config.backend_path, config.priority, config.cache_limit) == (
        ["/user", "/system"],
        {"a": 1, "b": 2},
        1 << 20,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('backend_paths = ["/a"]', "key 'backend_paths' is unknown"),
        ('backend_path = ["."]', "backend_path has '.'"),
        ('backend_path = ""', "backend_path has ''"),
        ("backend_path = [3]", "backend_path has 3"),
        ("\nbackend_path = /a\n", "line 2.*'backend_path = /a'"),
        ('backend_path = ["/a"', "not TOML"),
        ("priority = 3", "priority = 3 must be a table"),
        ("priority.cpu = true", "priority.cpu = True must be an integer"),
        ("[priority]\ncache_limit_mib = 5", "cache_limit_mib must stand above"),
        ('cache_limit_mib = "1 GB"', "cache_limit_mib = '1 GB' must be a positive integer"),
        ("cache_limit_mib = 0", "cache_limit_mib = 0 must"),
        ("# Für alle.".encode("latin-1"), "UTF-8"),
    ],
)
def test_a_mistake_is_reported_with_file_and_key_and_changes_nothing(text, message, configure):
    file = configure(text)
    with pytest.warns(UserWarning, match=f"{file}: .*{message}"):
        config = _config.current()
    assert config == _config.Config([file], config.mistakes)


def test_info_shows_a_mistake_and_the_other_settings_hold(configure, plugin, capsys):
    file = configure(f'colour = "green"\nbackend_path = ["{plugin("toy")}", "/absent"]')
    assert main(["info", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert report["config"] == [str(file)] and "'colour'" in report["mistakes"][0]
    assert (report["backends"][0]["name"], report["backends"][0]["status"]) == ("toy", "in use")
    main(["info"])
    assert "backend_path: /absent is not a folder" in capsys.readouterr().out


def test_the_order_of_the_search_paths(configure, plugin, monkeypatch):
    places = ("added", "variable", "user", "system", "packaged")
    added, variable, user, system, packaged = (plugin("toy", package=f"toy_{place}") for place in places)
    monkeypatch.setattr(numdnn._runtime.discovery, "SYSTEM_DIRECTORY", str(packaged))
    configure(f'backend_path = "{system}"', system=True)
    configure(f'backend_path = ["{user}", "{user}/"]')
    monkeypatch.setenv("NUMDNN_BACKEND_PATH", str(variable))
    numdnn.add_backend_path(added)
    found = [entry.found.module for entry in numdnn._runtime.registry.entries() if entry.found.name == "toy"]
    assert found == [f"toy_{place}" for place in places]


@pytest.mark.parametrize(("text", "first"), [("", "toy"), ("priority.toy = -1", "cpu"), ("priority.cpu = 2", "cpu")])
def test_a_priority_can_be_overridden(text, first, configure, plugin):
    configure(text)
    numdnn.add_backend_path(plugin("toy"))
    assert next(iter(numdnn.backends())) == first


def test_a_misspelt_backend_is_reported(configure, plugin, capsys):
    file = configure("[priority]\ntoy = 1\ncuda = 1\ncpuu = 2")
    numdnn.add_backend_path(plugin("toy"))
    with pytest.warns(UserWarning, match=f"{file}: priority.cpuu names no backend; .*cpu, cuda.*toy") as caught:
        numdnn.backends()
    assert len(caught) == 1 and main(["info", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["mistakes"] == [str(caught[0].message)]


KEYS = st.sampled_from(["backend_path", "priority", "priority.cpu", "priority.a.b", "cache_limit_mib", "cpu", '""'])
SCALARS = st.sampled_from(["1", "-1", "1.5", "nan", "true", "1979-05-27", "9" * 30, '"/a"', '"~a"', r'"/\u0000"'])
VALUES = st.recursive(
    SCALARS | st.text(max_size=5).map(json.dumps),
    lambda inner: (
        st.lists(inner).map(lambda items: f"[{', '.join(items)}]") | st.builds("{{{} = {}}}".format, KEYS, inner)
    ),
    max_leaves=4,
)
LINES = st.builds("{} = {}".format, KEYS, VALUES) | KEYS.map("[{}]".format) | KEYS.map("[[{}]]".format)


@settings(max_examples=400, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(LINES, max_size=3).map("\n".join) | st.text() | st.binary())
@example("a = " + "[" * 5000)
@example("a = " + "9" * 5000)
@example('a = {"at line 9," = 1, "at line 9," = 2')
def test_any_file_gives_usable_settings_and_at_worst_warnings(configure, text):
    file = configure(text)
    with warnings.catch_warnings(record=True, action="always") as caught:
        config = _config.current()
    assert [str(warning.message) for warning in caught] == config.mistakes
    assert all(mistake.startswith(f"{file}: ") for mistake in config.mistakes)
    assert all(os.path.isabs(folder) and "\0" not in folder for folder in config.backend_path)
    assert {type(number) for number in (config.cache_limit, *config.priority.values())} == {int}
    assert config.cache_limit >= 1 << 20
