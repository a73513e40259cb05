"""Trains a model that is written with `torch_npu`, on the stand-in and in JAX, side by side.

Run it with: python -m npujax.torch examples/port_ascend.py
"""

from typing import Any

import jax
import torch
import torch_npu
from torch import Tensor, nn

import npujax
from npujax.torch import to_jax

WORDS, WIDTH, HEADS, LENGTH, LR = 32, 64, 4, 16, 0.01


class Model(nn.Module):
    """Ascend's code, which knows nothing of JAX."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.gain = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.ones(WIDTH))
        self.qkv, self.up = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.head = nn.Linear(WIDTH, WORDS)
        self.register_buffer("mask", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens[:, :-1])
        query, key, value = self.qkv(torch_npu.npu_rms_norm(x, self.gain)[0]).chunk(3, -1)
        options = {"atten_mask": self.mask, "scale": (WIDTH // HEADS) ** -0.5}
        x = x + torch_npu.npu_fusion_attention(query, key, value, HEADS, "BSH", **options)[0]
        x = x + torch_npu.npu_swiglu(self.up(x))
        scores = torch_npu.npu_linear(x.flatten(0, 1), self.head.weight, self.head.bias)
        return torch_npu.npu_cross_entropy_loss(scores, tokens[:, 1:].flatten())[0].sum()


def main() -> None:
    torch.manual_seed(0)
    model = Model().to("npu")
    apply, params, buffers = to_jax(model)
    theirs = torch_npu.optim.NpuFusedAdamW(model.parameters(), LR, weight_decay=0.01)
    ours = npujax.optim.adamw(LR, weight_decay=0.01)

    @jax.jit
    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(lambda p: apply(p, buffers, tokens)[0])(params)
        return *ours.step(grads, state, params), loss

    state = ours.init(params)
    print("step  stand-in       JAX")
    for number in range(1, 11):
        # Each row counts upwards by a stride of its own.
        tokens = torch.randint(1, 4, (8, 1)) * torch.arange(LENGTH + 1) % WORDS
        theirs.zero_grad()
        their_loss = model(tokens.to("npu"))
        their_loss.backward()
        theirs.step()
        params, state, our_loss = step(params, state, tokens.numpy())
        print(f"{number:4}  {their_loss.item():8.6f}  {our_loss:8.6f}")


if __name__ == "__main__":
    main()
