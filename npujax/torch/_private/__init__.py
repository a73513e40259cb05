"""Every use of PyTorch's private API, each with the reason that nothing public serves.

PyTorch expects a device to be written in C++. What that would supply is supplied from here. To
support a new release of PyTorch, check each file.
"""

from npujax.torch._private import autograd, collectives, device, dynamo, memory, operators, transfer

__all__ = ["autograd", "collectives", "device", "dynamo", "memory", "operators", "transfer"]
