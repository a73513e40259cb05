import os
import sys
from pathlib import Path
from types import ModuleType

# A folder with another build of the kernels, such as the sanitizers'. Importing npujax loads its
# kernels from the folders of `npujax._cpu`, so that package is put in place first.
if "NPUJAX_TEST_BUILD" in os.environ:
    assert "npujax" not in sys.modules, "npujax has already loaded its usual build"
    package = sys.modules["npujax._cpu"] = ModuleType("npujax._cpu")
    source = Path(__file__).parent.parent / "npujax" / "_cpu"
    package.__path__ = [os.environ["NPUJAX_TEST_BUILD"], str(source)]
