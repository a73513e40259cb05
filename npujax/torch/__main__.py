"""Runs a script or a module as `python` would, with the `torch_npu` stand-in installed."""

import argparse
import runpy
import sys
from pathlib import Path

from npujax.torch import install


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m npujax.torch", "%(prog)s (script.py | -m module) [args]", __doc__
    )
    parser.add_argument("-m", action="store_true", help="run a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what to run, and its arguments")
    args = parser.parse_args()
    if not args.command:
        parser.error("name a script, or a module after -m")
    target = args.command[0]
    if not args.m and not Path(target).exists():
        parser.error(f"no such file: {target}")
    try:
        install()
    except RuntimeError as error:
        sys.exit(f"error: {error}")
    sys.argv = args.command
    if args.m:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
        return
    if not sys.flags.safe_path:
        sys.path[0] = str(Path(target).resolve().parent)
    runpy.run_path(target, run_name="__main__")


if __name__ == "__main__":
    main()
