"""The C++ that the CPU's kernels share, and the code that loads and calls them."""
