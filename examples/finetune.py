"""Fine-tunes a Llama, Mistral, Qwen or Gemma 3 model on a text or on conversations."""

if __name__ == "__main__":
    from llm import startup

    startup.prepare()

import argparse
import math
import os
import shlex
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax.numpy as jnp
from matplotlib.figure import Figure

from common import checkpoints, command, corpus
from llm import chat, decoding, lora
from llm.layout import BITS
from llm.pretrained import Pretrained
from llm.tuning import folders, loop
from llm.tuning.data import Data, of_conversations, of_text
from llm.tuning.records import File
from llm.tuning.trainer import WHOLE_MODEL, Trainer, on_top_of

MOST_STEPS, MOST_READINGS, SAMPLE_TOKENS = 40, 2, 48
FOR_TEXT = {"model": "HuggingFaceTB/SmolLM2-135M", "batch": 2, "length": 256}
FOR_CONVERSATIONS = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "batch": 1, "length": 1024}


@dataclass(frozen=True)
class Settings:
    text: Path | None
    model: str
    dtype: str
    steps: int | None
    batch: int
    length: int
    lora_rank: int | None
    weights: str | None
    lr: float
    seed: int
    out: Path | None
    save_minutes: float


def parse() -> tuple[Settings, File]:
    """Several defaults depend on what the file holds."""
    # AdamW moves each weight by about this much in a step.
    rate = command.number(float, lambda value: 0 < value <= 1, "above 0 and at most 1")
    parser = argparse.ArgumentParser(description=__doc__)
    add, count = parser.add_argument, command.COUNT
    add("text", nargs="?", type=Path, help="a text or conversations; default: Python's help topics")
    add("--model", help="a folder, or a hub's name; default: SmolLM2-135M or its Instruct model")
    add("--dtype", choices=("float32", "bfloat16"), default="float32")
    add("--steps", type=count, help=f"default: {MOST_STEPS}, or fewer for a short file")
    add("--batch", type=count, help="times --length is a step; default: 2, or 1 for conversations")
    add("--length", type=count, help="tokens in a window (256), or most in a conversation (1024)")
    add("--lora-rank", type=count, help="train adapters of this rank, and freeze the model")
    add("--weights", choices=BITS, help="keep the frozen layers so, beside --lora-rank")
    add("--lr", type=rate, help="the peak learning rate; default: 2e-4, or 1e-3 for adapters")
    add("--seed", type=command.SEED, default=0)
    add("--out", type=Path, help=f"folder to write to; default: {folders.USUAL}, or the next free")
    add("--save-minutes", type=command.POSITIVE, default=3, help="between checkpoints; default: 3")
    given = parser.parse_args()
    if given.weights and not given.lora_rank:
        parser.error("--weights needs --lora-rank, since quantized weights cannot be trained")
    if given.out:
        folders.check_free(given.out)
    file = File(given.text)
    usual = FOR_CONVERSATIONS if file.has_conversations else FOR_TEXT
    parser.set_defaults(**usual, lr=1e-3 if given.lora_rank else 2e-4)
    return Settings(**vars(parser.parse_args())), file


def start(settings: Settings, model: Pretrained, steps: int) -> tuple[Trainer, loop.SaveModel]:
    dtype, rank = jnp.dtype(settings.dtype), settings.lora_rank
    if rank is None:
        return Trainer(model.config, model.load(dtype), WHOLE_MODEL, steps, settings.lr), model.save
    if model.lora and model.lora.rank != rank:
        raise ValueError(f"--lora-rank must be {model.lora.rank}, as that of {model.source} is")
    frozen, adapters = model.load_apart(dtype, BITS[settings.weights] if settings.weights else None)
    lora.check_trainable(model.layout, adapters)
    own = model.lora
    if own is None:
        own, adapters = lora.initial(model.layout, rank, settings.seed)
    assemble = on_top_of(model.layout, frozen, own)
    trainer = Trainer(model.config, adapters, assemble, steps, settings.lr)
    return trainer, partial(model.save_adapters, own)


def identity(settings: Settings, steps: int, model: Pretrained, file: File) -> checkpoints.Json:
    """What a checkpoint must have in common with a run that resumes from it."""
    names = "dtype", "batch", "length", "lora_rank", "weights", "lr", "seed"
    digests = {"model": model.digest(), "text": file.digest()}
    return {name: getattr(settings, name) for name in names} | {"steps": steps} | digests


def plot(title: str, losses: list[float], before: float, after: float) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses, ".-", linewidth=0.8, label="training batch")
    axes.plot([0, len(losses)], [before, after], "o", label="held out, before and after")
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.set_title(title, parse_math=False)
    axes.legend()
    return figure


def sample(model: Pretrained, trainer: Trainer, prompt: list[int], seed: int) -> str:
    """The prompt, and what the model adds to it."""
    sampling, longest = chat.sampling_of(model.generation_config()), len(prompt) + SAMPLE_TOKENS
    rules = decoding.Rules(sampling, seed, model.stop_tokens(), SAMPLE_TOKENS, longest)
    sequences = decoding.Sequences(model.config, trainer.assemble(trainer.trained), 1)
    events = decoding.generate(sequences, [prompt], rules)
    tokens = prompt + [token for _, token in events if token is not None]
    return command.printable(model.tokenizer.decode(tokens, skip_special_tokens=True))


def chat_command(model: Path) -> str:
    programs = Path(sys.executable), Path(__file__).with_name("generate.py")
    short = [os.path.relpath(path) if Path.cwd() in path.parents else path for path in programs]
    return shlex.join(map(str, [*short, "--model", model]))


def report(settings: Settings, model: Pretrained, trainer: Trainer, data: Data, out: Path) -> None:
    title = f"{corpus.name_of(Path(settings.model))} on {corpus.name_of(settings.text)}"
    before, after = trainer.loss_before, trainer.loss_after
    plot(title, trainer.losses, before, after).savefig(out / "loss.png", dpi=120)
    text = sample(model, trainer, data.prompt.tolist(), settings.seed)
    (out / "sample.txt").write_text(text + "\n", encoding="utf-8")
    print(f"\n{text}\n")
    print(f"held-out loss before: {before:.3f} nats per token")
    print(f"held-out loss after:  {after:.3f} nats per token")
    print(f"wrote model, loss.png and sample.txt in {out}")
    print(f"chat with it: {chat_command(out / folders.MODEL)}")


@command.plain_exits()
def main() -> None:
    settings, file = parse()
    model = Pretrained(settings.model)
    read = of_conversations if file.has_conversations else of_text
    data = read(file, model, settings.batch, settings.length, settings.seed)
    # Past a few readings the model learns its text by heart, and the held-out loss rises.
    steps = settings.steps or min(MOST_STEPS, math.ceil(MOST_READINGS * data.batches_in_a_reading))
    trainer, save_model = start(settings, model, steps)

    with folders.claimed(settings.out, identity(settings, steps, model, file)) as claim:
        loop.run(trainer, data, claim, settings.save_minutes, save_model)
    report(settings, model, trainer, data, claim.folder)
    if rise := loop.rise(trainer):
        raise ValueError(f"{rise}: the model has learned its data by heart; lower --lr or --steps")


if __name__ == "__main__":
    main()
