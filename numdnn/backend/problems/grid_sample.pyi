# Written by docs/generate.py.
# ruff: noqa
# fmt: off
from numdnn._ops.grid_sample.problems import *
