"""Times npujax beside plain JAX and PyTorch. Run it with `make bench`."""
