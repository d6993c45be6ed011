# Compiler flags for the kernels.
