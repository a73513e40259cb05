"""A small Flux and a small UNet: the output and a gradient of each, on `npu` or on the CPU.

Given "jax", it checks all their gradients through `to_jax` against the CPU's.
"""

import json
import sys

import torch
from diffusers import FluxTransformer2DModel, UNet2DConditionModel
from diffusers.models.attention_processor import AttnProcessorNPU

device = sys.argv[1]


def outcome(model, inputs, dtype):
    if device == "jax":
        from tests.to_jax.helpers import assert_trains_alike

        def loss(output):
            return (output.sample**2).mean()

        return len(assert_trains_alike(model, loss=loss, tolerance=1e-4, **inputs))

    def moved(tensor):
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    output = model.to(device, dtype)(**{name: moved(t) for name, t in inputs.items()}).sample
    output.float().square().mean().backward()
    gradient = next(p for name, p in model.named_parameters() if "to_q.weight" in name).grad
    return {"output": output.flatten().tolist(), "gradient": gradient.flatten().tolist()}


def flux():
    torch.manual_seed(0)
    model = FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    if device == "npu":
        model.set_attention_backend("_native_npu")
    inputs = {
        "hidden_states": torch.randn(2, 16, 4),
        "encoder_hidden_states": torch.randn(2, 5, 32),
        "pooled_projections": torch.randn(2, 32),
        "timestep": torch.tensor([0.25, 0.5]),
        "img_ids": torch.randint(8, (16, 3)).float(),
        "txt_ids": torch.zeros(5, 3),
    }
    return outcome(model, inputs, torch.float32)


def unet():
    torch.manual_seed(0)
    model = UNet2DConditionModel(
        block_out_channels=(16, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        norm_num_groups=4,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    if device == "npu":
        model.set_attn_processor(AttnProcessorNPU())
    inputs = {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([3, 10]),
        "encoder_hidden_states": torch.randn(2, 5, 16),
    }
    # That processor calls Ascend's attention only in 16 bits.
    return outcome(model, inputs, torch.float16 if device == "npu" else torch.float32)


print(json.dumps({"flux": flux(), "unet": unet()}))
