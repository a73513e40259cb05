"""What `import torch` calls in a process that has inherited this folder."""

import importlib
import importlib.util


def load() -> None:
    if importlib.util.find_spec("npujax"):  # The child may be another environment's Python.
        importlib.import_module("npujax.torch").install()
