"""An empty torchvision, which `make install-vllm` installs under that name.

vllm-ascend imports the real one for its models of images. PyPI's build of it does not load beside
a PyTorch without CUDA.
"""

import sys
from unittest.mock import MagicMock

__path__ = []
transforms, io = MagicMock(), MagicMock()
sys.modules.update(
    {
        "torchvision.io": io,
        "torchvision.transforms": transforms,
        "torchvision.transforms.functional": transforms.functional,
        "torchvision.transforms.v2": transforms.v2,
        "torchvision.transforms.v2.functional": transforms.v2.functional,
    }
)
