"""Per topic: an entry point, a plain-torch reference and the Triton kernels."""
