"""A folder for each family of problems.

In each, `__init__.py` has `propose` and the planning, which imports no Numba. A large family has a further planning
module for each algorithm. `kernels.py` or `<algorithm>_kernels.py` has the kernels, and `geometry.py` their arguments.
"""
