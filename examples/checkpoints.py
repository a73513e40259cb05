"""Saves a run with Orbax, and resumes it."""

import hashlib
import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from training import Run

FORMAT = 1


class Checkpoints:
    """Brings `run` to the newest checkpoint in `folder`, if there is one, and saves later ones.

    Orbax renames a checkpoint into place once it is whole, so a kill at any moment leaves the last
    good one. A damaged or mismatched one is a `ValueError`, and nothing is written.
    """

    def __init__(self, folder: Path, run: Run, text: np.ndarray) -> None:
        recipe = asdict(run.recipe)
        self.run, self.settings = run, {**recipe.pop("model"), **recipe, "text": _digest(text)}
        folder = folder.resolve()
        steps = [int(path.name) for path in folder.glob("*") if path.name.isdecimal()]
        if steps:
            self._restore(folder / str(max(steps)))
        folder.mkdir(parents=True, exist_ok=True)
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        self.manager = ocp.CheckpointManager(folder, options=options)

    def save(self) -> None:
        arrays, run = self._arrays(), self.run
        record = {"format": FORMAT, "settings": self.settings, "losses": run.losses}
        record["held_out_losses"] = [*run.held_out_losses.items()]
        record["digest"] = _digest(arrays, record)
        items = {"arrays": ocp.args.StandardSave(arrays), "record": ocp.args.JsonSave(record)}
        self.manager.save(len(run.losses), args=ocp.args.Composite(**items))

    def close(self) -> None:
        """Waits for the last save, which runs beside training."""
        self.manager.close()

    def _arrays(self) -> Any:
        """Plain nested dicts, so that what is stored depends on no class of Flax's or optax's."""
        state = self.run.state._asdict()
        count = state.pop("count")
        trees = {name: nnx.to_pure_dict(tree) for name, tree in state.items()}
        return {"params": nnx.to_pure_dict(self.run.params), "optimizer": {"count": count, **trees}}

    def _restore(self, path: Path) -> None:
        damaged = f"{path} is damaged; move it away to resume from the checkpoint before it"

        def read(**item: Any) -> Any:
            with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
                try:
                    return reader.restore(path, ocp.args.Composite(**item))[next(iter(item))]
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
        for name in run.state._fields[1:]:
            nnx.replace_by_pure_dict(getattr(run.state, name), state[name])
        run.state = run.state._replace(count=state["count"])
        run.losses, run.held_out_losses = record["losses"], dict(record["held_out_losses"])


def _digest(arrays: Any, record: Any = None) -> str:
    """Orbax does not notice every flipped bit."""
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for array in jax.tree.leaves(arrays):
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:16]
