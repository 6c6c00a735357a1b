"""From a `@cuda.jit` function to PTX. This is all that knows Numba's and LLVM's insides.

Numba reads the bytecode of the dispatcher's `py_func`, infers types and lowers to LLVM IR, in contexts of our own.
llvmlite's NVPTX target then writes PTX. `numba.cuda` lends only its names, and no CUDA toolkit takes part.
"""
