"""The device functions that the kernels share."""
