"""What the families of ops share: the contraction, the window, the reduction and the epilogue.

Each has its planning, `geometry` and `kernels`, as a family has.
"""
