"""`make kernels`: compiles the GPU kernels without a GPU, and reports their resource usage."""
