"""The kernels, one in each file. Every grid is one-dimensional."""
