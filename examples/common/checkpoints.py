"""Saves any pytree of arrays with Orbax, beside a record of the run, and restores the newest."""

import fcntl
import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils.epath.gpath import PosixGPath

FORMAT = 1

Json = dict[str, Any]


class InUseError(ValueError):
    pass


class Saved(NamedTuple):
    arrays: Any
    history: Json  # Whatever else the run needs to go on, such as its losses.


class _LiteralPath(PosixGPath):
    """Orbax's own paths take `[`, `*` and `?` in a folder's name for a pattern, and miss files."""

    def glob(self, pattern: str) -> Iterator[Any]:
        return map(_LiteralPath, Path(self).glob(pattern))


class Checkpoints:
    """The last two checkpoints in `folder`, of the one run that `settings` describe.

    Orbax renames a checkpoint into place once it is whole, so a kill at any moment leaves the last
    good one. A damaged or mismatched one is a `ValueError`, as is a folder that another run is
    using, and nothing is written. A save that fails is an `OSError` from a later call.
    """

    def __init__(self, folder: Path, settings: Json) -> None:
        self.folder, self.settings = folder.resolve(), settings
        self._manager: Any = None  # It tidies the folder as it starts, so it waits for a save.
        self.folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            if jax.process_index() == 0:
                stack.enter_context(_locked(self.folder))
            self.newest = _newest(self.folder)
            if self.newest:
                _record_of(self.newest, settings)
            self._held = stack.pop_all()

    def __enter__(self) -> "Checkpoints":
        return self

    def __exit__(self, *_: object) -> None:
        with self._held, self._saving():
            if self._manager:
                self._manager.close()

    def restore(self, like: Any) -> Saved:
        """The newest. `like` has its tree, shapes and shardings, so the devices may differ."""
        assert self.newest
        record = _record_of(self.newest, self.settings)
        nested = _read(self.newest, "arrays", ocp.args.StandardRestore(_nested(like)))
        if record.pop("digest", None) != digest(nested, record):
            raise _damaged(self.newest, "its digest differs")

        def restored(path: Any, _: Any) -> jax.Array:
            node = nested
            for name in _names(path):
                node = node[name]
            return node

        del record["format"], record["settings"]
        return Saved(jax.tree.map_with_path(restored, like), record)

    def save(self, step: int, saved: Saved) -> None:
        """The files are written beside the training that follows."""
        nested = _nested(saved.arrays)
        record = {"format": FORMAT, "settings": self.settings, **saved.history}
        record["digest"] = digest(nested, record)
        items = {"arrays": ocp.args.PyTreeSave(nested), "record": ocp.args.JsonSave(record)}
        with self._saving():
            if self._manager is None:
                _hide_background_tracebacks()
                self._manager = _manager_of(self.folder)
            self._manager.save(step, args=ocp.args.Composite(**items))

    def wait(self) -> None:
        """Until the last save is whole."""
        with self._saving():
            if self._manager:
                self._manager.wait_until_finished()

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # TensorStore's messages are long, and name the system's error among their details.
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else error
            raise OSError(f"a checkpoint could not be saved in {self.folder}: {cause}") from error


def holds_run(folder: Path, settings: Json) -> bool:
    """Whether the newest checkpoint there has these settings."""
    newest = _newest(folder.resolve())
    try:
        return bool(newest and _record_of(newest, settings))
    except ValueError:
        return False


def digest(arrays: Any, record: Any = None) -> str:
    """Orbax does not notice every flipped bit."""
    hashed = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for array in jax.tree.leaves(arrays):
        hashed.update(np.asarray(array).tobytes())
    return hashed.hexdigest()[:16]


def _manager_of(folder: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
    # Compressing floats saves a tenth of the space, and takes most of the time and much memory.
    arrays = ocp.PyTreeCheckpointHandler(use_compression=False)
    handlers = {"arrays": arrays, "record": ocp.JsonCheckpointHandler()}
    return ocp.CheckpointManager(_LiteralPath(folder), options=options, item_handlers=handlers)


def _names(path: Any) -> list[str]:
    return [jax.tree_util.keystr((key,), simple=True) for key in path]


def _nested(tree: Any) -> Json:
    """Plain nested dicts, so that what is stored depends on no class of ours, Flax's or optax's."""
    nested: Json = {}
    for path, array in jax.tree.leaves_with_path(tree):
        *parents, last = _names(path)
        node = nested
        for name in parents:
            node = node.setdefault(name, {})
        node[last] = array
    return nested


def _newest(folder: Path) -> Path | None:
    steps = [path for path in folder.glob("*") if path.name.isdecimal()]
    return max(steps, key=lambda path: int(path.name), default=None)


def _record_of(path: Path, settings: Json) -> Json:
    record = _read(path, "record", ocp.args.JsonRestore())
    if not (isinstance(record, dict) and isinstance(record.get("settings"), dict)):
        raise _damaged(path, "it has no settings")
    if record.get("format") != FORMAT:
        raise ValueError(f"{path} has format {record.get('format')}, and this reads {FORMAT}")
    for name, value in settings.items():
        if (stored := record["settings"].get(name)) != value:
            raise ValueError(f"{path} is of another run: its {name} is {stored}, not {value}")
    return record


def _read(path: Path, item: str, how: Any) -> Any:
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
        try:
            return reader.restore(_LiteralPath(path), ocp.args.Composite(**{item: how}))[item]
        except Exception as error:  # Orbax raises many kinds, a bare Exception among them.
            raise _damaged(path, type(error).__name__) from error


def _damaged(path: Path, sign: str) -> ValueError:
    advice = "move it away to resume from the checkpoint before it"
    return ValueError(f"{path} is damaged; {advice} ({sign})")


def _hide_background_tracebacks() -> None:
    """When a save fails, Orbax's threads each print the error that `Checkpoints` raises once."""
    for name in ("absl", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)

    # Each write that was still under way then reports to an event loop that has gone.
    def unless_orphaned(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    sys.unraisablehook = unless_orphaned


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system ends the lock with the process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InUseError(f"another run is using {folder}") from None
        yield
    finally:
        os.close(descriptor)
