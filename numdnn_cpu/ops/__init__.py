"""A package for each family of problems.

Its `propose(problem, device)` yields candidates, best guess first. It and the modules named after algorithms
cut the work into items, and import no Numba. Where a sum is split, the split depends only on the problem, so that
every thread count gives the same bits.

`kernels` and `*_kernels` are imported only when the cache lacks a kernel. A factory there takes what is compiled in
and returns the `@njit` function `kernel(item, g, *pointers)`, which does one work item of the geometry `g`.
"""
