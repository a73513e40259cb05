"""Saves a run with Orbax, and resumes it."""

import fcntl
import hashlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from demo.training import Run
from etils.epath.gpath import PosixGPath
from flax import nnx

FORMAT = 1


class SaveError(Exception):
    pass


class _LiteralPath(PosixGPath):
    """Orbax's own paths take `[`, `*` and `?` in a folder's name for a pattern, and miss files."""

    def glob(self, pattern: str) -> Iterator[Any]:
        return map(_LiteralPath, Path(self).glob(pattern))


class Checkpoints:
    """Brings `run` to the newest checkpoint in `folder`, if there is one, and saves later ones.

    Orbax renames a checkpoint into place once it is whole, so a kill at any moment leaves the last
    good one. A damaged or mismatched one is a `ValueError`, as is a folder that another run is
    using, and nothing is written. A save that fails is a `SaveError` from a later call.
    """

    def __init__(self, folder: Path, run: Run, text: np.ndarray) -> None:
        recipe = asdict(run.recipe)
        self.run, self.settings = run, {**recipe.pop("model"), **recipe, "text": _digest(text)}
        self.folder = folder = folder.resolve()
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            if jax.process_index() == 0:
                stack.enter_context(_locked(folder))
            steps = [int(path.name) for path in folder.iterdir() if path.name.isdecimal()]
            if steps:
                self._restore(folder / str(max(steps)))
            options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
            self.manager = ocp.CheckpointManager(_LiteralPath(folder), options=options)
            self.held = stack.pop_all()

    def save(self) -> None:
        arrays, run = self._arrays(), self.run
        record = {"format": FORMAT, "settings": self.settings, "losses": run.losses}
        record["held_out_losses"] = [*run.held_out_losses.items()]
        record["digest"] = _digest(arrays, record)
        items = {"arrays": ocp.args.StandardSave(arrays), "record": ocp.args.JsonSave(record)}
        with self._saving():
            self.manager.save(len(run.losses), args=ocp.args.Composite(**items))

    def close(self) -> None:
        """Waits for the last save, which runs beside training."""
        with self.held, self._saving():
            self.manager.close()

    @contextmanager
    def _saving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # TensorStore's messages are long, and name the system's error among their details.
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = os.strerror(int(code[1])) if code else error
            raise SaveError(f"a checkpoint could not be saved in {self.folder}: {cause}") from error

    def _arrays(self) -> Any:
        """Plain nested dicts, so that what is stored depends on no class of Flax's or optax's."""
        params, optimizer = map(nnx.to_pure_dict, (self.run.params, self.run.state["opt_state"]))
        return {"params": params, "optimizer": optimizer}

    def _restore(self, path: Path) -> None:
        damaged = f"{path} is damaged; move it away to resume from the checkpoint before it"

        def read(**item: Any) -> Any:
            (name,) = item
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
                try:
                    return reader.restore(_LiteralPath(path), ocp.args.Composite(**item))[name]
                except Exception as error:  # Orbax raises many kinds, a bare Exception among them.
                    raise ValueError(f"{damaged} ({type(error).__name__})") from error

        record = read(record=ocp.args.JsonRestore())
        if not (isinstance(record, dict) and isinstance(record.get("settings"), dict)):
            raise ValueError(damaged)
        if record.get("format") != FORMAT:
            raise ValueError(f"{path} has format {record.get('format')}, and this reads {FORMAT}")
        for name, value in self.settings.items():
            if (stored := record["settings"].get(name)) != value:
                raise ValueError(f"{path} is of another run: its {name} is {stored}, not {value}")
        # The run's own arrays give the shardings, so the count of devices may differ.
        arrays = read(arrays=ocp.args.StandardRestore(self._arrays()))
        if record.pop("digest", None) != _digest(arrays, record):
            raise ValueError(f"{damaged} (its digest differs)")

        run, state = self.run, arrays["optimizer"]
        nnx.replace_by_pure_dict(run.params, arrays["params"])
        # Flax's optimizer counts the steps once more, and that is not stored.
        step = state["count"].astype(np.uint32)
        nnx.replace_by_pure_dict(run.state, {"opt_state": state, "step": step})
        run.losses, run.held_out_losses = record["losses"], dict(record["held_out_losses"])


def hide_background_tracebacks() -> None:
    """When a save fails, Orbax's threads each print the error that `SaveError` reports once."""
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
            raise ValueError(f"another run is using {folder}") from None
        yield
    finally:
        os.close(descriptor)


def _digest(arrays: Any, record: Any = None) -> str:
    """Orbax does not notice every flipped bit."""
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for array in jax.tree.leaves(arrays):
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:16]
