"""A PyTorch module as a JAX function.

`tracing.py` runs the module and PyTorch's own backward pass on tensors that have shapes alone.
`recorder.py` sees each operator on the way, and writes it down as a step of `steps.py`, which the
table in `aten/` computes in JAX. `passes.py` jits the two lists of steps. `convert.py` joins them
with `jax.custom_vjp`, and `backend.py` with PyTorch's autograd.
"""

# In a child process this loads the stand-in, which must not find a module here half imported.
import torch  # noqa: F401
