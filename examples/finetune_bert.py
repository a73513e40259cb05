"""Fine-tunes a Hugging Face BERT on Ascend, to tell which help topic a paragraph is from.

Nothing here knows of npujax. With no card: python -m npujax.torch examples/finetune_bert.py
"""

import argparse
import copy
import random
import statistics
import sys
import time
from collections.abc import Iterable
from pydoc_data.topics import topics
from typing import Any

import torch
import torch_npu
import transformers

TOPICS = ["debugger", "formatstrings", "specialnames", "string-methods"]
BETA1, BETA2, EPSILON, WEIGHT_DECAY, MAX_GRAD_NORM = 0.9, 0.999, 1e-6, 0.01, 1.0
BATCH, LENGTH = 8, 128
CONFIGS: dict[str, dict[str, Any]] = {
    "tiny": {
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_hidden_layers": 2,
    },
    "base": {},
}


class NpuBertAdam(torch.optim.Optimizer):
    def __init__(self, params: Iterable[torch.Tensor], lr: float) -> None:
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            norm = torch.nn.utils.get_total_norm([p.grad for p in params]).item()
            for p in params:
                state = self.state[p]
                if not state:
                    state.update(m=torch.zeros_like(p), v=torch.zeros_like(p))
                decay = WEIGHT_DECAY if p.ndim > 1 else 0.0
                self.update(p.data, state["m"], state["v"], p.grad, group["lr"], norm, decay)

    def update(
        self, p: Any, m: Any, v: Any, grad: Any, lr: float, norm: float, decay: float
    ) -> None:
        torch_npu.npu_bert_apply_adam(
            lr, BETA1, BETA2, EPSILON, grad, MAX_GRAD_NORM, norm, decay, out=(p, m, v)
        )


class PlainBertAdam(NpuBertAdam):
    def update(
        self, p: Any, m: Any, v: Any, grad: Any, lr: float, norm: float, decay: float
    ) -> None:
        clip = 1 / max(norm, 1)
        m.mul_(BETA1).add_(grad, alpha=(1 - BETA1) * clip)
        v.mul_(BETA2).addcmul_(grad, grad, value=(1 - BETA2) * clip**2)
        p.mul_(1 - lr * decay).addcdiv_(m, v.sqrt().add_(EPSILON), value=-lr)


class Run:
    def __init__(self, model: Any, device: str, lr: float, steps: int) -> None:
        self.model, self.device = copy.deepcopy(model).to(device).train(), device
        kind = NpuBertAdam if device == "npu" else PlainBertAdam
        self.optimizer = kind(self.model.parameters(), lr)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / (steps / 10), 1 - step / steps)
        )
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def forward(self, batch: dict[str, torch.Tensor]) -> Any:
        return self.model(**{name: tensor.to(self.device) for name, tensor in batch.items()})

    def step(self, batch: dict[str, torch.Tensor]) -> None:
        start = time.perf_counter()
        loss = self.forward(batch).loss
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        torch.npu.synchronize()  # type: ignore[attr-defined]
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)


def load(name: str, config: str | None) -> tuple[Any, Any]:
    """The model and its tokenizer."""
    bert: Any = transformers.BertForSequenceClassification
    if config:
        settings = transformers.BertConfig(**CONFIGS[config])
        settings.num_labels = len(TOPICS)
        return bert(settings), transformers.ByT5Tokenizer()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        return bert.from_pretrained(name, num_labels=len(TOPICS)), tokenizer
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        sys.exit(f"error: cannot load {name} (--config tiny needs no download): {cause}")


def paragraphs(tokenizer: Any) -> dict[str, torch.Tensor]:
    """As many from each topic, shuffled."""
    parts = [sorted({p for p in topics[t].split("\n\n") if len(p) > 80}) for t in TOPICS]
    rng, count = random.Random(0), min(map(len, parts))
    examples = [(text, i) for i, part in enumerate(parts) for text in rng.sample(part, count)]
    rng.shuffle(examples)
    texts = [" ".join(text.split()) for text, _ in examples]
    inputs = tokenizer(
        texts, padding="max_length", truncation=True, max_length=LENGTH, return_tensors="pt"
    )
    return {**inputs, "labels": torch.tensor([label for _, label in examples])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--config", choices=CONFIGS, help="random weights, and no download")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--compare", action="store_true", help="also run plain PyTorch on the CPU")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")

    torch.manual_seed(0)
    model, tokenizer = load(args.model, args.config)
    data = paragraphs(tokenizer)
    held_out = len(data["labels"]) // 5
    runs = [
        Run(model, device, args.lr, args.steps) for device in ["npu", "cpu"][: 1 + args.compare]
    ]
    torch.manual_seed(0)  # So that both devices drop the same units.
    rng = random.Random(0)
    for step in range(1, args.steps + 1):
        rows = rng.sample(range(held_out, len(data["labels"])), BATCH)
        for run in runs:
            run.step({name: tensor[rows] for name, tensor in data.items()})
        print(f"step {step:3}", *(f"{r.device} loss {r.losses[-1]:.6f}" for r in runs), sep="   ")

    runs[0].model.eval()
    with torch.no_grad():
        logits = runs[0].forward({name: tensor[:held_out] for name, tensor in data.items()}).logits
    right = int((logits.argmax(1).cpu() == data["labels"][:held_out]).sum())
    print(f"held out: {right} of {held_out} paragraphs right, among {len(TOPICS)} topics")
    if args.compare:
        npu, cpu = runs
        gap = max(abs(a - b) for a, b in zip(npu.losses, cpu.losses, strict=True))
        ratio = statistics.median(a / b for a, b in zip(npu.seconds, cpu.seconds, strict=True))
        print(f"largest difference in loss: {gap:.1e}")
        print(f"median step: {statistics.median(npu.seconds):.2f} s, {ratio:.2f} times the CPU's")


if __name__ == "__main__":
    main()
