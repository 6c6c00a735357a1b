# Written by docs/generate.py.
# ruff: noqa
# fmt: off
from numdnn._ops.softmax.problems import *
