"""The operators, one file each. `npujax` re-exports the public ones."""
