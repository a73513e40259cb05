"""A script written for CUDA. It prints its losses, and with `--cpu` runs without the stand-in."""

import json
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

if "--cpu" not in sys.argv:
    from torch_npu.contrib import transfer_to_npu  # noqa: F401

device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
torch.manual_seed(0)
torch.cuda.manual_seed_all(0)
torch.backends.cudnn.benchmark = True
inputs = torch.randn(64, 8)
loader = DataLoader(TensorDataset(inputs, inputs.argmax(1)), 16, pin_memory=True, num_workers=2)


def make_model():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)).to(device)


model, losses = make_model(), []
optimizer, scaler = torch.optim.AdamW(model.parameters(), 0.02), torch.amp.GradScaler(device.type)
for _ in range(3):
    for x, labels in loader:
        with torch.autocast(device.type, torch.float16):
            logits = model(x.to(device, non_blocking=True))
            loss = nn.functional.cross_entropy(logits.float(), labels.to(device))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "cuda.pt")
    saved, model = torch.load("cuda.pt", map_location=device), make_model()
    model.load_state_dict(saved["model"])
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(saved["optimizer"])
print(json.dumps({"device": loss.device.type, "dtype": str(logits.dtype), "losses": losses}))
