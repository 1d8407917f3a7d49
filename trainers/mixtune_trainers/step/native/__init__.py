"""Internal: the step's kernels in C++, for an x86 CPU with AVX2 or AVX-512."""
