"""The package in which Ascend keeps `CompilerConfig`."""
