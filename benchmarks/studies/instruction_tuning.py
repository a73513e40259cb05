"""A step on packed conversations, beside transformers and peft, in SmolLM2-135M's shape."""

import numpy as np
import peft
import torch

import npujax
from benchmarks.case import Run, count
from benchmarks.measure import Rows
from benchmarks.studies import language_model
from benchmarks.studies.language_model import Settings
from llm import lora
from llm.config import config_of
from llm.layout import layout_of
from llm.llama import Pack
from llm.tuning import conversations, trainer
from llm.tuning.conversations import Conversation

# The peers get the same pack with its positions, or each conversation as a row of a padded batch.
CONTENDERS = "npujax", "pytorch_packed", "pytorch_padded"
_LR, _RANK = 1e-4, 16


def _conversations(vocabulary: int, scale: float) -> list[Conversation]:
    """Six, of 1024 tokens in all. The second half of each is its answer."""
    random = np.random.default_rng(0)
    lengths = [1 + count(scale, length, 4 * length) for length in (96, 128, 160, 176, 208, 256)]
    return [
        Conversation(random.integers(vocabulary, size=n), np.arange(n) >= n // 2) for n in lengths
    ]


def _packed(chats: list[Conversation]) -> Pack:
    (pack,) = conversations.packs(chats, sum(len(chat.tokens) - 1 for chat in chats))
    return pack


def _in_npujax(settings: Settings, chats: list[Conversation], has_adapters: bool) -> Run:
    layout, pack = layout_of(settings), _packed(chats)
    weights = language_model.params_of(settings, "float32")
    trained: trainer.Trained = weights
    assemble = trainer.WHOLE_MODEL
    if has_adapters:
        own, trained = lora.initial(layout, _RANK, 0)
        assemble = trainer.on_top_of(layout, weights, own)
    optimizer = npujax.optim.adamw(_LR, weight_decay=0)
    step = trainer.training_step(config_of(settings), optimizer)
    return language_model.jax_steps(step, (trained, optimizer.init(trained)), pack, assemble)


def _in_pytorch(
    settings: Settings, chats: list[Conversation], has_adapters: bool, is_packed: bool
) -> Run:
    model = language_model.in_transformers(settings, "float32")
    if has_adapters:
        own, adapters = lora.initial(layout_of(settings), _RANK, 0)
        tensors = lora.as_tensors(adapters)
        model = peft.get_peft_model(model, peft.LoraConfig(**own.stored))
        peft.set_peft_model_state_dict(model, {k: torch.tensor(v) for k, v in tensors.items()})
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trained, _LR, weight_decay=0, fused=True)

    longest = max(len(chat.tokens) for chat in chats) - 1
    rows = (
        [_packed(chats)] if is_packed else [next(conversations.packs([c], longest)) for c in chats]
    )
    tokens, labels, positions, _ = (
        torch.tensor(np.stack(part), device=model.device).long() for part in zip(*rows, strict=True)
    )
    # Padding comes last, so under a causal mask it needs none of its own.
    options = {"position_ids": positions} if is_packed else {}

    def forward() -> torch.Tensor:
        return model(tokens, labels=labels, shift_labels=labels, **options).loss

    return language_model.pytorch_steps(forward, optimizer)


def build(contender: str, trains: str, scale: float) -> Run:
    """Each call takes a step, and returns the loss before it. It `trains` "whole" or "lora"."""
    settings = language_model.settings_of(scale)
    chats = _conversations(settings.vocab_size, scale)
    if contender == "npujax":
        return _in_npujax(settings, chats, trains == "lora")
    return _in_pytorch(settings, chats, trains == "lora", contender == "pytorch_packed")


def study(scale: float, rounds: int) -> Rows:
    steps = language_model.Steps("instruction_tuning", build, CONTENDERS)
    return [steps.row(trains, scale, max(1, rounds // 3)) for trains in ("whole", "lora")]
