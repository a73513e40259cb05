"""What a script does before its other imports, so that it starts sooner."""

import os
import sys
from pathlib import Path


def prepare() -> None:
    # Where PyTorch is installed, transformers would spend seconds importing it, for nothing.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That PyTorch is missing.

    # JAX runs what it finds in its cache, so that lies in the user's own folder.
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(caches / "npujax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
