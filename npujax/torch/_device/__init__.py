"""The `npu` device, and PyTorch's ordinary operators on it. It knows nothing of Ascend's."""

# In a child process this loads the stand-in, which must not find a module here half imported.
import torch  # noqa: F401
