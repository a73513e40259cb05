"""Waits for the program to end, adds up the tallies of its processes, and gives the report.

It is run as a script, and imports nothing but the standard library.
"""

import fcntl
import json
import os
import shutil
import signal
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Users' tools read the JSON, so within a format it only gains keys.
FORMAT = 1
ENDED = "ended"  # An empty tally of this name says that a rank's program is over.

Row = dict[str, Any]
_PLACE = "file", "line", "code", "library"
_FIELDS = {
    "operators": ("name", "dtypes"),
    "warnings": ("kind", "message", *_PLACE),
    "missing": ("name", *_PLACE),
}
# For each kind of key that is counted, its section of the report and the count's name.
_COUNTED = {
    "call": ("operators", "calls"),
    "backward": ("operators", "backward_calls"),
    "warning": ("warnings", "count"),
    "missing": ("missing", "count"),
}


def entries_in(folder: Path) -> Iterator[tuple[int | None, str, list[Any], int]]:
    """Of each line of each tally: the process's rank, the key's kind and fields, and the number."""
    for tally in folder.glob("*/*"):
        # The last piece is empty, or a line that its process is still writing.
        lines = [line.split(maxsplit=1) for line in tally.read_text().split("\n")[:-1]]
        entries = [(json.loads(key), int(number)) for number, key in lines]
        rank = next((number for key, number in entries if key == ["rank"]), None)
        for (kind, *fields), number in entries:
            yield rank, kind, fields, number


def added_up(folder: Path) -> dict[str, Any]:
    sections: dict[str, dict[str, Row]] = {name: {} for name in _FIELDS}
    peaks: dict[tuple[int, int | None], int] = defaultdict(int)
    latest, chip, budget = 0, None, None
    for rank, kind, fields, number in entries_in(folder):
        if kind in _COUNTED:
            section, count_name = _COUNTED[kind]
            row = sections[section].setdefault(json.dumps(fields), _new_row(section, fields))
            row[count_name] += number
            row["ranks"] = sorted({*row["ranks"], rank} - {None})
        elif kind == "memory":
            peaks[fields[0], rank] = max(peaks[fields[0], rank], number)
        elif kind == "settings" and number > latest:
            latest, (chip, budget) = number, fields

    in_order = sorted(peaks, key=lambda key: (key[0], key[1] or 0))
    return {
        "format": FORMAT,
        "chip": chip,
        "memory_budget": budget,
        **{name: [rows[key] for key in sorted(rows)] for name, rows in sections.items()},
        "memory": [
            {"device": f"npu:{index}", "rank": rank, "peak_bytes": peaks[index, rank]}
            for index, rank in in_order
        ],
    }


def _new_row(section: str, fields: list[Any]) -> Row:
    counts = {name: 0 for its_section, name in _COUNTED.values() if its_section == section}
    return {**dict(zip(_FIELDS[section], fields, strict=True)), **counts, "ranks": []}


def text_of(report: dict[str, Any]) -> str:
    def warnings(kind: str) -> list[str]:
        return [_finding(row["message"], row) for row in report["warnings"] if row["kind"] == kind]

    sections = {
        "Ascend operators called": list(map(_operator, report["operators"])),
        "Fails on a card": warnings("fails"),
        "Differs on a card": warnings("differs"),
        "Missing from the stand-in": [_finding(row["name"], row) for row in report["missing"]],
        "Peak memory of tensors": [_peak(row, report["memory_budget"]) for row in report["memory"]],
    }
    lines = ["", f"Report of the npujax stand-in, as an Ascend {report['chip']}"]
    for title, rows in sections.items():
        lines += ["", f"{title}:", *(f"  {row}" for row in rows or ["none"])]
    return "\n".join(lines)


def _operator(row: Row) -> str:
    counts = _plural(row["calls"], "call")
    if row["backward_calls"]:
        counts += f", {row['backward_calls']} backward"
    return f"{row['name']} ({', '.join(row['dtypes'])}): {counts}{_on_ranks(row['ranks'])}"


def _finding(title: str, row: Row) -> str:
    times = _plural(row["count"], "time") + _on_ranks(row["ranks"])
    lines = [title, f"{row['file']}:{row['line']}, {times}"]
    if row["code"]:
        lines.append(f"  {row['code']}")
    if row["library"]:
        lines.append(f"through {row['library']}")
    return "\n    ".join(lines)


def _peak(row: Row, budget: int | None) -> str:
    ranks = [] if row["rank"] is None else [row["rank"]]
    of_budget = f" of {size_text(budget)}" if budget else ""
    return f"{row['device']}{_on_ranks(ranks)}: {size_text(row['peak_bytes'])}{of_budget}"


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _on_ranks(ranks: list[int]) -> str:
    noun = "rank" if len(ranks) == 1 else "ranks"
    return f" on {noun} {', '.join(map(str, ranks))}" if ranks else ""


def size_text(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 2**power:
            return f"{count / 2**power:.2f} {unit}"
    return f"{count} bytes"


def _is_last(lock: int, folder: Path) -> bool:
    fcntl.flock(lock, fcntl.LOCK_UN)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return folder.exists()


def _write_whole(file: Path, text: str) -> None:
    unfinished = file.with_name(f".{file.name}.{os.getpid()}")
    unfinished.write_text(text)
    unfinished.replace(file)


def main(own: Path, owner: int, lock: int, ranks: int, is_printed: bool, json_file: str) -> None:
    """`own` is the folder of this rank, whose process is the `owner`."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to all of a job.
    # The owner is still the parent after an `exec`, which would have closed a pipe.
    while os.getppid() == owner and not (own / ENDED).exists():
        time.sleep(0.01)
    (own / ENDED).touch()  # The folder's time is then that of the end.
    folder = own.parent
    if not _is_last(lock, folder):
        return
    report = added_up(folder)
    # Otherwise a rank has yet to start, and will give the report again with its own part added.
    if len(list(folder.iterdir())) >= ranks:
        shutil.rmtree(folder, ignore_errors=True)
    if json_file:
        _write_whole(Path(json_file), json.dumps(report, indent=2) + "\n")
    if is_printed:
        print(text_of(report), file=sys.stderr)


if __name__ == "__main__":
    _, folder_name, parent, lock_number, rank_count, printed, json_name = sys.argv
    numbers = int(parent), int(lock_number), int(rank_count)
    main(Path(folder_name), *numbers, printed == "1", json_name)
