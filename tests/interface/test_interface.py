"""What the docs have shown keeps working, and what is new gets recorded."""

import pytest

from ..interop.kits import load
from .record import PARTS, broken, current, promises, recorded, unannounced


@pytest.mark.parametrize("part", PARTS)
def test_the_interface_is_as_recorded(part):
    if part != "core":
        load(part)
    then, now = promises(recorded(part)), current(part)
    assert unannounced(broken(recorded(part), now)) == [], "keep these, or give their upgrade steps in CHANGELOG.md"
    assert sorted(promises(now) - then) == [], "run `python -m tests.interface.record`"


@pytest.mark.parametrize(
    ("changelog", "excused"),
    [
        ("## Changes\n- `numdnn.old` is gone.\n  To upgrade, call `new`.", True),
        ("## Upgrading\n- For `old(x)`, write `new(x)`.", True),
        ("## Changes\n- `old` is gone.\n- To upgrade, rename `other`.", False),
        ("## Upgrading\n- The old way is gone.", False),
    ],
)
def test_a_break_needs_its_upgrade_step_and_stored_data_has_no_excuse(changelog, excused):
    assert unannounced(["numdnn.old takes x at 0"], changelog) == ["numdnn.old takes x at 0"] * (not excused)
    assert unannounced(["numdnn.old prints x before y"], changelog)


@pytest.mark.parametrize(
    ("changed", "breaks"),
    [
        ("f(x, y=1, z=2, *, out=None, new=0)", False),
        ("f(x, y=1, out=None)", False),
        ("f(x=0, y=1, *, out=None)", False),
        ("f(x, z=2, y=1, *, out=None)", True),
        ("f(x, y=2, *, out=None)", True),
        ("f(a, y=1, *, out=None)", True),
        ("f(x, /, y=1, *, out=None)", True),
        ("f(x, *, y=1, out=None)", True),
        ("f(x, y=1, *, out=None, new)", True),
        ("f(x, y=1)", True),
        ("g(x, y=1, *, out=None)", True),
    ],
)
def test_only_an_optional_addition_is_no_break(changed, breaks):
    assert bool(broken(["f(x, y=1, *, out=None)"], [changed])) == breaks


@pytest.mark.parametrize(("changed", "breaks"), [("P prints x new y", False), ("P prints y x", True)])
def test_a_problems_fields_keep_their_order(changed, breaks):
    assert bool(promises(["P prints x y"]) - promises([changed])) == breaks
