"""Takes a run from its start, or its newest checkpoint, to a saved model."""

import itertools
import math
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from tqdm import tqdm

from common.command import held_back, note
from llm.tuning import folders
from llm.tuning.data import Data
from llm.tuning.trainer import Trainer

MOST_RISE = 1.0  # Of the held-out loss, in nats.

SaveModel = Callable[..., None]  # From what is trained, and a new folder.


def run(
    trainer: Trainer, data: Data, claim: folders.Claim, minutes: float, save_model: SaveModel
) -> None:
    """A checkpoint is saved every so many `minutes`, and at a signal, which ends the script."""
    out, checkpoints = claim
    if checkpoints.newest:
        trainer.resume(checkpoints)
        note(f"resuming after step {len(trainer.losses)}, in {out}")
    else:
        trainer.begin(data.held_out)

    with held_back(signal.SIGINT, signal.SIGTERM) as signals:
        _take_steps(trainer, data, claim, minutes, signals)
        progress = f"step {len(trainer.losses)} of {trainer.steps}"
        _exit_if_any(signals, f"Stopped after {progress}, in {out}. The same command resumes.")

        trainer.loss_after = trainer.mean_loss(data.held_out)
        if rise(trainer) and not _has_learned(trainer, data):
            raise _diverged(out, rise(trainer))
        try:
            folders.finish(out, partial(save_model, trainer.trained))
        except (OSError, ValueError):
            trainer.save(checkpoints)
            raise
    _exit_if_any(signals, f"The run was finished, and its model is {out / folders.MODEL}.")


def rise(trainer: Trainer) -> str:
    """Words for a held-out loss that has ended far above where it began. Otherwise it is empty."""
    before, after = trainer.loss_before, trainer.loss_after
    is_near = after <= before + MOST_RISE
    return "" if is_near else f"the held-out loss rose from {before:.3f} to {after:.3f}"


def _take_steps(
    trainer: Trainer, data: Data, claim: folders.Claim, minutes: float, signals: list[int]
) -> None:
    done, saved_at = len(trainer.losses), time.monotonic()
    # The batches follow from the seed, so a resumed run skips those that it has had.
    batches = itertools.islice(data.batches(), done, trainer.steps)
    with tqdm(desc="training", initial=done, total=trainer.steps) as bar:
        for step, batch in enumerate(batches, done + 1):
            trainer.step(batch)
            if not math.isfinite(loss := trainer.losses[-1]):
                raise _diverged(claim.folder, f"the loss became {loss} at step {step}")
            if signals:
                break
            bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            bar.update()
            if time.monotonic() - saved_at > 60 * minutes:
                trainer.save(claim.checkpoints)
                saved_at = time.monotonic()
        if signals:
            with suppress(OSError):  # Ctrl-C may have ended the program that reads our output.
                note("\nSaving a checkpoint.")
            trainer.save(claim.checkpoints)


def _has_learned(trainer: Trainer, data: Data) -> bool:
    """Whether it does better than it did on a batch that it was trained on."""
    return trainer.mean_loss([next(data.batches())]) < trainer.losses[0]


def _diverged(out: Path, sign: str) -> ValueError:
    """The checkpoints go, since they could only lead to the same useless weights again."""
    folders.discard_checkpoints(out)
    return ValueError(f"{sign}, so no model was saved; lower --lr")


def _exit_if_any(signals: list[int], message: str) -> None:
    if signals:
        note(message)
        sys.exit(128 + signals[0])
