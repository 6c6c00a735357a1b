"""The sizes that tensor cores fix."""

BLOCK = 16  # Rows and columns of a warp's accumulator, and the depth of one product of halves.
RUN = 8  # Halves in 16 bytes, which are a row of one of ldmatrix's matrices, and which a swizzle keeps together.
