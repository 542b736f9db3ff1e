"""What depends on the device: torch's choice of arithmetic, and the kernels that a GPU compiles."""
