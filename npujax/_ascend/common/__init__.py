"""What Ascend's names share: `out=`, their checks, and how one is described to the stand-in."""
