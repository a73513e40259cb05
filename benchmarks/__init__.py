"""Times npujax beside plain JAX and PyTorch. Run it with `make bench`."""

import sys
from pathlib import Path

# The examples import one another as scripts do, and one study times their model.
sys.path.append(str(Path(__file__).parent.parent / "examples"))
