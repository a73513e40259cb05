"""A `torch_npu` optimizer step, ported to `npujax.compat` line by line.

Above each line is the Ascend line that it replaces. `jax.Ref` plays the part of a tensor that is
updated in place, so the step keeps its shape and can still be jitted.
"""

# import torch, torch_npu
import jax
import jax.numpy as jnp

from npujax import compat

LR, BETA1, BETA2, EPS, MAX_GRAD_NORM, WEIGHT_DECAY = 0.01, 0.9, 0.999, 1e-6, 1.0, 0.01

# x = torch.randn(256, 8).npu()
x = jax.random.normal(jax.random.key(0), (256, 8))
# y = x.sum(1, keepdim=True) / 4 + 1
y = x.sum(1, keepdims=True) / 4 + 1
# params = [torch.zeros(s, device="npu", requires_grad=True) for s in [(1, 8), (1,)]]
params = [jax.new_ref(jnp.zeros(s)) for s in [(1, 8), (1,)]]
# moments = [(torch.zeros_like(p), torch.zeros_like(p)) for p in params]
moments = [(jax.new_ref(jnp.zeros(p.shape)), jax.new_ref(jnp.zeros(p.shape))) for p in params]


def loss_of(weight: jax.Array, bias: jax.Array) -> jax.Array:
    # return ((torch_npu.npu_linear(x, weight, bias) - y) ** 2).mean()
    return ((compat.npu_linear(x, weight, bias) - y) ** 2).mean()


@jax.jit
def step() -> jax.Array:
    # loss = loss_of(*params); grads = torch.autograd.grad(loss, params)
    loss, grads = jax.value_and_grad(loss_of, (0, 1))(*(p[...] for p in params))
    # norm = torch.sqrt(sum((g * g).sum() for g in grads))
    norm = jnp.sqrt(sum((g * g).sum() for g in grads))
    for p, grad, (m, v) in zip(params, grads, moments, strict=True):
        # torch_npu.npu_bert_apply_adam(
        #     LR, BETA1, BETA2, EPS, grad, MAX_GRAD_NORM, norm, WEIGHT_DECAY, out=(p.data, m, v)
        # )
        compat.npu_bert_apply_adam(
            LR, BETA1, BETA2, EPS, grad, MAX_GRAD_NORM, norm, WEIGHT_DECAY, out=(p, m, v)
        )
    return loss


if __name__ == "__main__":
    for i in range(101):
        loss = step()
        if i % 20 == 0:
            print(f"step {i:3}  loss {loss:.6f}")
