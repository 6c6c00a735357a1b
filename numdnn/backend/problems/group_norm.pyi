# Written by docs/generate.py.
# ruff: noqa
# fmt: off
from numdnn._ops.group_norm.problems import *
