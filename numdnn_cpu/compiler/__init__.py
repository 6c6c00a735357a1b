"""From `@njit` functions to machine code. Every private name of Numba and LLVM is used here alone."""
