"""Ascend's operators on `npu` tensors, each computed by its namesake in `npujax.compat`.

`operators.py` defines `torch.ops.npu.*`. Each turns its arguments into a `Call` and a flat list of
tensors, for one of the few operators of `dispatch.py`. Those are all that autograd and
`torch.compile` need to know, and `compute.py` runs them.
"""

# In a child process this loads the stand-in, which must not find a module here half imported.
import torch  # noqa: F401
