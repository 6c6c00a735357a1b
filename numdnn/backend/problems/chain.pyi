# Written by docs/generate.py.
# ruff: noqa
# fmt: off
from numdnn._ops.chain.problems import *
