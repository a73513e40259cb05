"""`torch_npu.optim`. npujax computes the three Adams, and the rest are PyTorch's own."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from npujax._ops.adam.rule import Rule, bert_rule, pytorch_rule
from npujax.torch import _missing, _warnings
from npujax.torch._bridge import adam
from npujax.torch._report import events

_Group = dict[str, Any]
_FUSED_DTYPES = torch.float32, torch.float16


class NpuFusedOptimizerBase(torch.optim.Optimizer):
    is_fused_optimizer = True

    def add_param_group(self, param_group: _Group) -> None:
        super().add_param_group(param_group)
        for param in self.param_groups[-1]["params"]:
            if param.requires_grad and param.dtype not in _FUSED_DTYPES:
                rule = "on a card a fused optimizer's parameters must be float16 or float32"
                _warnings.fails(f"{rule}, but got {param.dtype}")

    def zero_grad(self, set_to_none: bool = False) -> None:
        if set_to_none:
            raise ValueError("set_to_none is not supported in fused optimizers")
        super().zero_grad(set_to_none=False)

    def clip_grad_norm_fused_(self, max_norm: float, norm_type: float = 2) -> Tensor:
        """Clips the gradients of every group together, and returns their norm from before."""
        return _clip(self._stepping(), max_norm, norm_type)

    def get_combined_params(self) -> list[Tensor | None]:
        """The float32 and the float16 parameters that have gradients, each as one flat tensor."""
        return [_combined(self._stepping(dtype)) for dtype in _FUSED_DTYPES]

    def get_combined_grads(self) -> list[Tensor | None]:
        """The same of the gradients. Writing to either writes to the tensors that it holds."""
        return [_combined([p.grad for p in self._stepping(dtype)]) for dtype in _FUSED_DTYPES]

    def _stepping(self, dtype: torch.dtype | None = None) -> list[Any]:
        params = [param for group in self.param_groups for param in _with_gradients(group)]
        return [param for param in params if dtype in (None, param.dtype)]


def _count_step(optimizer: torch.optim.Optimizer, *arguments: Any) -> None:
    if isinstance(optimizer, NpuFusedOptimizerBase):
        events.called(type(optimizer).__name__, (p.dtype for p in optimizer._stepping()))


register_optimizer_step_post_hook(_count_step)


def _combined(tensors: list[Tensor]) -> Tensor | None:
    """A flat tensor of which they are views. They are moved into one, unless they have been."""
    if not tensors:
        return None
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(0).set_(tensors[0].untyped_storage())
    if len(flat) == sum(sizes):
        pairs = zip(tensors, flat.split(sizes), strict=True)
        if all(t.is_contiguous() and t.data_ptr() == part.data_ptr() for t, part in pairs):
            return flat
    flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors])
    for tensor, part in zip(tensors, flat.split(sizes), strict=True):
        tensor.data = part.view(tensor.shape)
    return flat


def _with_gradients(group: _Group) -> list[Tensor]:
    return [param for param in group["params"] if param.grad is not None]


def _clip(params: list[Any], max_norm: float, norm_type: float = 2) -> Tensor:
    # In float32, where `clip_grad_norm_` would overflow on float16 gradients.
    norms = [torch.linalg.vector_norm(p.grad, norm_type, dtype=_wide(p.dtype)) for p in params]
    total = torch.nn.utils.get_total_norm(norms, norm_type)
    torch.nn.utils.clip_grads_with_norm_(params, max_norm, total)
    return total


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _ComputedByNpujax(NpuFusedOptimizerBase):
    def rule_of(self, group: _Group, completed: int) -> Rule:
        """For the group's parameters that have `completed` steps."""
        raise NotImplementedError

    def prepare_gradients(self, group: _Group) -> None:
        pass

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                self.prepare_gradients(group)
            adam.run([batch for group in self.param_groups for batch in self._batches_of(group)])
        for group in self.param_groups:
            for param in _with_gradients(group):
                self.state[param]["step"] += 1
        return loss

    def _batches_of(self, group: _Group) -> Iterator[adam.Batch]:
        names = ["exp_avg", "exp_avg_sq"]
        if group.get("amsgrad"):
            names.append("max_exp_avg_sq")
        by_completed_steps = defaultdict(list)
        for param in _with_gradients(group):
            state = self.state[param]
            for name in names:
                if name not in state:
                    state[name] = torch.zeros_like(param)
            state["step"] = int(state.get("step", 0))  # Loading a state makes it a tensor.
            by_completed_steps[state["step"]].append([param, *(state[name] for name in names)])
        for completed, states in by_completed_steps.items():
            yield adam.Batch(self.rule_of(group, completed), states)


class _Adam(_ComputedByNpujax):
    def rule_of(self, group: _Group, completed: int) -> Rule:
        lr, eps, decay = (float(group[name]) for name in ("lr", "eps", "weight_decay"))
        beta1, beta2 = map(float, group["betas"])
        corrections = 1 - beta1 ** (completed + 1), 1 - beta2 ** (completed + 1)
        return pytorch_rule(
            lr,
            (beta1, beta2),
            corrections,
            eps,
            decay,
            decoupled=group["decoupled_weight_decay"],
            grad_scale=-1.0 if group["maximize"] else 1.0,
        )


class NpuFusedAdam(_Adam, torch.optim.Adam):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, _floats(betas), eps, weight_decay, amsgrad)


class NpuFusedAdamW(_Adam, torch.optim.AdamW):
    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
    ) -> None:
        super().__init__(params, lr, _floats(betas), eps, weight_decay, amsgrad)


def _floats(betas: tuple[float, float]) -> tuple[float, float]:
    """PyTorch refuses an int."""
    return float(betas[0]), float(betas[1])


# After the warm-up: the share of the learning rate, from the progress and the warm-up's end.
_SCHEDULES: dict[str, Callable[[float, float], float]] = {
    "warmup_constant": lambda progress, warmup: 1,
    "warmup_cosine": lambda progress, warmup: (1 + math.cos(math.pi * progress)) / 2,
    "warmup_linear": lambda progress, warmup: max((1 - progress) / (1 - warmup), 0),
    "warmup_poly": lambda progress, warmup: math.sqrt(max(1 - progress, 0)),
}


class NpuFusedBertAdam(_ComputedByNpujax):
    """`npujax.bert_apply_adam`, after clipping the gradients of each group and dtype together.

    `warmup` is a share of `t_total` steps. A `t_total` of -1 keeps the learning rate constant.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | None = None,
        warmup: float = -1,
        t_total: int = -1,
        schedule: str = "warmup_linear",
        b1: float = 0.9,
        b2: float = 0.999,
        e: float = 1e-6,
        weight_decay: float = 0.01,
        max_grad_norm: float = 1.0,
    ) -> None:
        defaults = {"lr": lr, "warmup": warmup, "t_total": t_total, "schedule": schedule}
        defaults |= {"b1": b1, "b2": b2, "e": e, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"max_grad_norm": max_grad_norm})

    def add_param_group(self, param_group: _Group) -> None:
        group = self.defaults | param_group
        rules = {
            "lr": (group["lr"] is not None and group["lr"] >= 0, "at least 0"),
            "warmup": (group["warmup"] == -1 or 0 <= group["warmup"] < 1, "-1, or in [0, 1)"),
            "t_total": (group["t_total"] == -1 or group["t_total"] > 0, "-1, or positive"),
            "schedule": (group["schedule"] in _SCHEDULES, f"one of {', '.join(_SCHEDULES)}"),
            "b1": (0 <= group["b1"] < 1, "in [0, 1)"),
            "b2": (0 <= group["b2"] < 1, "in [0, 1)"),
            "e": (group["e"] >= 0, "at least 0"),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise ValueError(f"Invalid {name}: it must be {rule}, got {group[name]!r}")
        super().add_param_group(param_group)

    def prepare_gradients(self, group: _Group) -> None:
        # As upstream, it reads the optimizer's limit and not a group's own.
        if (limit := self.defaults["max_grad_norm"]) > 0:
            by_dtype = defaultdict(list)
            for param in _with_gradients(group):
                by_dtype[param.dtype].append(param)
            for params in by_dtype.values():
                _clip(params, limit)

    def rule_of(self, group: _Group, completed: int) -> Rule:
        return bert_rule(
            float(group["lr"]) * _scheduled(group, completed),
            group["b1"],
            group["b2"],
            group["e"],
            weight_decay=max(group["weight_decay"], 0),
            max_grad_norm=-1,
            global_grad_norm=0,
            step_size=None,
            adam_mode=0,
        )


def _scheduled(group: _Group, completed: int) -> float:
    if group["t_total"] == -1:
        return 1
    progress, warmup = completed / group["t_total"], group["warmup"]
    if progress < warmup:
        return progress / warmup
    return _SCHEDULES[group["schedule"]](progress, warmup)


class NpuFusedSGD(NpuFusedOptimizerBase, torch.optim.SGD): ...


class NpuFusedRMSprop(NpuFusedOptimizerBase, torch.optim.RMSprop): ...


class NpuFusedAdadelta(NpuFusedOptimizerBase, torch.optim.Adadelta): ...


class _Lacking(NpuFusedOptimizerBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _missing.function(type(self).__name__)()


class NpuFusedLamb(_Lacking): ...


class NpuFusedAdamP(_Lacking): ...


class NpuFusedRMSpropTF(_Lacking): ...


__getattr__ = _missing.module_getattr(__name__)
