"""For two processes: ZeRO 2 and 3, with DeepSpeed's fused Adam and its activation checkpointing.

Rank 0 prints the losses and last parameters of each, and those of PyTorch's AdamW on the CPU.
"""

import json

import deepspeed
import torch
import torch.distributed as dist
import torch_npu
from deepspeed.utils import safe_get_full_fp32_param
from torch import nn

ADAM = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-6, "weight_decay": 0.1}
torch.manual_seed(0)
INPUTS, TARGETS = torch.randn(6, 8, 16), torch.randn(6, 8, 16)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(16))
        self.up, self.down = nn.Linear(16, 64), nn.Linear(32, 16)
        self.runs = 0

    def forward(self, x):
        self.runs += 1
        if x.is_cpu:
            gate, up = self.up(nn.functional.rms_norm(x, [16], self.gamma, 1e-6)).chunk(2, -1)
            return x + self.down(nn.functional.silu(gate) * up)
        normed, _ = torch_npu.npu_rms_norm(x, self.gamma)
        return x + self.down(torch_npu.npu_swiglu(self.up(normed)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.blocks = nn.Linear(16, 16), nn.ModuleList([Block(), Block()])

    def forward(self, x, targets):
        x = self.first(x)
        for block in self.blocks:
            x = block(x) if x.is_cpu else deepspeed.checkpointing.checkpoint(block, x)
        return nn.functional.mse_loss(x, targets)


def on_the_cpu():
    model, losses = Model(), []
    optimizer = torch.optim.AdamW(model.parameters(), **ADAM)
    for x, targets in zip(INPUTS, TARGETS, strict=True):
        optimizer.zero_grad()
        loss = model(x, targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return {"losses": losses, "parameters": flat(model.parameters())}


def with_zero(stage):
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": ADAM},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    if stage == 3:
        config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    model, losses = Model(), []
    engine, *_ = deepspeed.initialize(model=model, config=config)
    assert type(engine.basic_optimizer).__name__ == "FusedAdam" and engine.device.type == "npu"
    for batch in zip(INPUTS, TARGETS, strict=True):
        loss = engine(*(part.chunk(2)[dist.get_rank()].to(engine.device) for part in batch))
        engine.backward(loss)
        engine.step()
        dist.all_reduce(mean := loss.detach(), dist.ReduceOp.AVG)
        losses.append(mean.item())
    assert model.blocks[0].runs == 2 * len(losses)  # Checkpointing has run each block again.
    return {"losses": losses, "parameters": flat(map(safe_get_full_fp32_param, model.parameters()))}


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).tolist()


deepspeed.init_distributed()
assert dist.get_backend() == "hccl"
results = {"cpu": on_the_cpu(), "zero 2": with_zero(2), "zero 3": with_zero(3)}
if dist.get_rank() == 0:
    with open("results.json", "w") as file:
        json.dump(results, file)
dist.barrier()
dist.destroy_process_group()
