"""The report: what a run called, what a card would make of it, and how much memory it took.

Each process keeps a `tally` of its `events` in a file, so that nothing is lost however it ends.
`writer.py` runs in a process of its own, outlives the program, and adds the files up.
"""

import multiprocessing.util
import os
import re
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from npujax.torch import _settings
from npujax.torch._report.writer import ENDED

# How `writer.py` begins a report of any format.
_START_OF_REPORT = re.compile(rb'\{\s*"format":\s*\d+,\s*"chip":')
_PROCESS_BEGAN = time.time() - time.thread_time()  # At the latest.


class Report(NamedTuple):
    """The folder for this process's tally, and where the sum goes."""

    folder: str
    is_printed: bool
    json_file: str | None
    owner: int  # The ids of the process that asked for it, and of its writer.
    writer: int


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
    for report in running:
        if report.owner == os.getpid():  # It may be another program by now, after an `exec`.
            _finish_at_exit(report)
    if any(report.is_printed for report in running):
        is_printed = False
    if any(report.json_file == json_file for report in running):
        json_file = None
    if not (is_printed or json_file):
        return
    if json_file:  # No tool must take an earlier run's for this one's.
        Path(json_file).unlink(missing_ok=True)
    folder, ranks = _folder(position=len(running))
    writer = _start_writer(folder, ranks, is_printed, json_file)
    report = Report(str(folder), is_printed, json_file, os.getpid(), writer)
    _settings.current.reports.append(list(report))
    _finish_at_exit(report)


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


def _locked(folder: Path) -> int:
    """A descriptor that holds a shared lock on it, and that a new process inherits."""
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    os.set_inheritable(descriptor, True)
    return descriptor


def _remove_earlier_jobs(own: Path) -> None:
    """A job of which some rank never started has left the folders of the others.

    So may a quick rank of this job. But a launcher starts its ranks in order, so a higher one that
    ended before this process began is not of this job.
    """
    import fcntl

    for folder in own.parent.iterdir():
        if int(folder.name) <= int(own.name):
            continue
        # A rank that is running has its lock. Another rank may be removing the folder too.
        with suppress(BlockingIOError, FileNotFoundError), ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if folder.stat().st_mtime < _PROCESS_BEGAN:
                _empty(folder)
                folder.rmdir()


def _empty(folder: Path) -> None:
    for tally in folder.iterdir():
        tally.unlink()


def _start_writer(folder: Path, ranks: int, is_printed: bool, json_file: str | None) -> int:
    """Returns its process id."""
    # Each rank's writer holds the job's lock, and so the last of them knows that it is the last.
    job_lock = _locked(folder.parent)
    while True:  # Another rank may take the folder for an earlier job's, until it is locked.
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            rank_lock = _locked(folder)
            if os.path.samestat(os.fstat(rank_lock), folder.stat()):
                break
            os.close(rank_lock)
    _empty(folder)
    _remove_earlier_jobs(folder)

    script = Path(__file__).with_name("writer.py")
    arguments = script, folder, os.getpid(), job_lock, ranks, int(is_printed), json_file or ""
    writer = os.posix_spawn(
        sys.executable,
        [sys.executable, "-I", "-S", *map(str, arguments)],
        os.environ,
        file_actions=[(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in (0, 1)],
        # A signal to the program's process group must not reach it. conda's Python lacks `setsid`.
        setpgroup=0,
    )
    os.close(job_lock)
    os.close(rank_lock)
    return writer


@cache
def _finish_at_exit(report: Report) -> None:
    # Unlike an `atexit` hook, this runs after Python has joined the processes that were left to it.
    multiprocessing.util.Finalize(None, _finish, [report], exitpriority=-sys.maxsize)


def _finish(report: Report) -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        if not stream.closed:  # The program's own output comes first.
            stream.flush()
    with suppress(FileNotFoundError, ChildProcessError):
        Path(report.folder, ENDED).touch()
        os.waitpid(report.writer, 0)
