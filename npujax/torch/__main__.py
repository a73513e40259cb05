"""Runs a script or a module as `python` would, with the `torch_npu` stand-in installed."""

import argparse
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from pathlib import Path
from types import ModuleType

from npujax.torch import _settings, install


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m npujax.torch", "%(prog)s [options] (script.py | -m module) [args]", __doc__
    )
    parser.add_argument("--strict", action="store_true", help="fail where a card would fail")
    chips = ", ".join(_settings.CHIPS)
    parser.add_argument("--chip", help=f"the chip to play: {chips}; by default the first")
    parser.add_argument("--memory", metavar="SIZE", help="each device's memory, such as 64G")
    parser.add_argument("--report", action="store_true", help="print a summary at the end")
    parser.add_argument("--report-json", metavar="FILE", help="write the summary for tools")
    parser.add_argument("-m", action="store_true", help="run a module")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="what to run, and its arguments")
    args = parser.parse_args()
    if not args.command:
        parser.error("name a script, or a module after -m")
    target = args.command[0]
    if not args.m and not Path(target).exists():
        parser.error(f"no such file: {target}")
    try:
        install(
            strict=args.strict,
            chip=args.chip,
            memory=args.memory,
            report=args.report,
            report_json=args.report_json,
        )
    except ValueError as error:
        parser.error(str(error))
    except RuntimeError as error:
        sys.exit(f"error: {error}")
    sys.argv = args.command
    _run(target, is_module=args.m)


def _run(target: str, is_module: bool) -> None:
    """`runpy`'s public functions would take `__main__` away before `atexit` and threads end."""
    program = sys.modules["__main__"] = ModuleType("__main__")
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if is_module:
        run_as_main(target)
        return
    path = Path(target).absolute()
    if pkgutil.get_importer(str(path)):  # A folder or an archive, with a `__main__.py`.
        sys.path.insert(0, str(path))
        run_as_main("__main__", alter_argv=False)
        return
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent)
    loader_type = SourcelessFileLoader if path.suffix == ".pyc" else SourceFileLoader
    loader = loader_type("__main__", str(path))
    program.__file__, program.__loader__ = str(path), loader
    code = loader.get_code("__main__") if path.suffix == ".pyc" else None
    exec(code or compile(path.read_bytes(), path, "exec"), vars(program))


if __name__ == "__main__":
    main()
