"""The `hccl` back end: PyTorch's gloo, run on the host's view of each tensor."""

# In a child process this loads the stand-in, which must not find a module here half imported.
import torch  # noqa: F401
