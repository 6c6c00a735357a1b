"""Which kernels solve a problem, and how its work is cut into items. Nothing here imports Numba.

Each family of problems has a module of the same name. Its `UNDERSTANDS` lists the ops and fields that it
knows, and its `propose(problem, device)` yields candidates, best guess first. Where a sum is split, the
split depends only on the problem, so that every thread count gives the same bits.
"""
