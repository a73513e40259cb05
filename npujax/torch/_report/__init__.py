"""The report: what a run called, what a card would make of it, and how much memory it took.

Each process keeps a `tally` of its `events` in a file, so that nothing is lost however it ends.
`writer.py` runs in a process of its own, outlives the program, and adds the files up.
"""

import atexit
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from npujax.torch import _settings

# How `writer.py` begins a report of any format.
_START_OF_REPORT = re.compile(rb'\{\s*"format":\s*\d+,\s*"chip":')


class Report(NamedTuple):
    """The folder for this process's tally, and where the sum goes."""

    folder: str
    is_printed: bool
    json_file: str | None


def checked_file(file: str | os.PathLike[str]) -> str:
    path = Path(file).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise ValueError(f"report_json must name a regular file, got {str(file)!r}")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ValueError(f"report_json must be in a folder that can be written, got {str(file)!r}")
    if not _may_be_replaced(path):
        raise ValueError(
            f"report_json must name a new file or an earlier report, but {str(file)!r} holds"
            " something else, which the report would replace"
        )
    return str(path)


def _may_be_replaced(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            start = stream.read(256)
    except FileNotFoundError:  # Another rank may have removed it a moment ago.
        return True
    except PermissionError:
        return False
    return not start or _START_OF_REPORT.match(start) is not None


def start(is_printed: bool, json_file: str | None) -> None:
    """Whatever this process or its parent has asked for already is not started again."""
    running = [Report(*fields) for fields in _settings.current.reports]
    if any(report.is_printed for report in running):
        is_printed = False
    if any(report.json_file == json_file for report in running):
        json_file = None
    if not (is_printed or json_file):
        return
    if json_file:  # No tool must take an earlier run's for this one's.
        Path(json_file).unlink(missing_ok=True)
    folder, ranks = _folder(position=len(running))
    _start_writer(folder, ranks, is_printed, json_file)
    _settings.current.reports.append(list(Report(str(folder), is_printed, json_file)))


def _folder(position: int) -> tuple[Path, int]:
    """This process's folder, and how many processes have one beside it.

    The ranks that a launcher has started each ask for the report themselves. They find one another
    by their job's port, which no other job on this machine has.
    """
    if not {"MASTER_PORT", "LOCAL_RANK"} <= os.environ.keys():
        return Path(tempfile.mkdtemp(prefix="npujax-report-"), "0"), 1
    name = f"npujax-report-{os.getuid()}-{int(os.environ['MASTER_PORT'])}-{position}"
    shared = Path(tempfile.gettempdir(), name)
    shared.mkdir(mode=0o700, exist_ok=True)
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1
    return shared / str(int(os.environ["LOCAL_RANK"])), int(ranks)


def _start_writer(folder: Path, ranks: int, is_printed: bool, json_file: str | None) -> None:
    import fcntl

    # Each rank's writer holds this lock, and so the last of them knows that it is the last.
    lock = os.open(folder.parent, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_SH)
    folder.mkdir(parents=True, exist_ok=True)
    for earlier_tally in folder.iterdir():
        earlier_tally.unlink()

    script = Path(__file__).with_name("writer.py")
    arguments = folder.parent, lock, ranks, int(is_printed), json_file or ""
    writer = subprocess.Popen(
        [sys.executable, "-I", "-S", *map(str, (script, *arguments))],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        pass_fds=[lock],
        start_new_session=True,  # A signal to the program's process group must not reach it.
    )
    os.close(lock)
    assert writer.stdin
    # The writer begins when its input is closed, which also happens if this process is killed.
    os.register_at_fork(after_in_child=writer.stdin.close)
    atexit.register(_wait_for, writer, os.getpid())


def _wait_for(writer: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            if not stream.closed:  # The program's own output comes first.
                stream.flush()
        writer.communicate(b"\n")
