"""numdnn.jax on several devices gives JAX's own results and gradients."""

import json
from pathlib import Path

import pytest


@pytest.mark.parametrize("device", ["cpu"])
def test_each_way_of_using_several_devices(jax, python):
    """In a process of its own, since the number of devices is fixed once JAX has started."""
    distances = json.loads(python(Path(__file__).with_name("sharded.py").read_text()))
    assert len(distances) == 14
    assert {name: value for name, value in distances.items() if isinstance(value, str) or not value < 2e-4} == {}
