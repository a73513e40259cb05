"""Where a run writes. Nothing here deletes or replaces a finished model, or any file of a user's.

A run's folder has `checkpoints` until the run is finished, and then `model`.
"""

import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from common.checkpoints import Checkpoints, InUseError, Json, holds_run
from llm import lora, pretrained

USUAL = Path("runs/finetune")
MODEL, CHECKPOINTS, PARTIAL_MODEL = "model", "checkpoints", "partial-model"


class Claim(NamedTuple):
    folder: Path
    checkpoints: Checkpoints


def holds_model(folder: Path) -> bool:
    model = folder / MODEL
    is_empty = model.is_dir() and not model.is_symlink() and not any(model.iterdir())
    weights = pretrained.TENSORS, pretrained.INDEX, lora.TENSORS_FILE
    is_itself_one = any((folder / name).exists() for name in weights)
    return is_itself_one or (os.path.lexists(model) and not is_empty)


def check_free(folder: Path) -> None:
    if holds_model(folder):
        raise ValueError(f"{folder} already holds a model, which stays as it is; use another --out")


@contextmanager
def claimed(out: Path | None, run: Json) -> Iterator[Claim]:
    """The folder for the run that these settings describe, locked against other runs."""
    with ExitStack() as stack:
        for folder in [out] if out else _candidates(run):
            try:
                checkpoints = Checkpoints(folder / CHECKPOINTS, run)
                break
            except InUseError:
                if out:
                    raise
        stack.callback(_remove_if_empty, folder / CHECKPOINTS, folder)
        stack.enter_context(checkpoints)
        check_free(folder)  # Another run may have finished there by now.
        _remove(folder, _is_scrap)
        yield Claim(folder, checkpoints)


def finish(folder: Path, write_model: Callable[[Path], None]) -> None:
    """The model appears whole or not at all, and only then do the checkpoints go."""
    partial_model = folder / CHECKPOINTS / PARTIAL_MODEL
    try:
        write_model(partial_model)
        for file in filter(Path.is_file, partial_model.rglob("*")):
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        partial_model.rename(folder / MODEL)  # It fails if that is there and holds anything.
    finally:
        _remove(folder, _is_scrap)
    discard_checkpoints(folder)


def discard_checkpoints(folder: Path) -> None:
    _remove(folder, lambda path: (path / "record").is_dir() and path.name.isdecimal())


def _candidates(run: Json) -> Iterator[Path]:
    """Those in which this run is unfinished, and then those that are unused."""
    for folder in [USUAL, *sorted(USUAL.parent.glob(f"{USUAL.name}-[0-9]*"))]:
        if not holds_model(folder) and holds_run(folder / CHECKPOINTS, run):
            yield folder
    numbered = (USUAL.with_name(f"{USUAL.name}-{number}") for number in itertools.count(2))
    yield from filter(_is_unused, itertools.chain([USUAL], numbered))


def _is_unused(folder: Path) -> bool:
    if not folder.is_dir():
        return not os.path.lexists(folder)
    has_other_files = any(path.name != CHECKPOINTS for path in folder.iterdir())
    return not has_other_files and all(map(_is_scrap, folder.glob(f"{CHECKPOINTS}/*")))


def _is_scrap(path: Path) -> bool:
    """What a run leaves that is killed while it writes."""
    return path.name == PARTIAL_MODEL or ".orbax-checkpoint-tmp" in path.name


def _remove(folder: Path, is_chosen: Callable[[Path], bool]) -> None:
    for path in filter(is_chosen, list(folder.glob(f"{CHECKPOINTS}/*"))):
        shutil.rmtree(path)


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()
