"""Collectives. Their kernels get boxed objects, and a Python back end cannot join a mixed group."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


def backend_of(boxed_group: Any, device: torch.device) -> Any:
    return torch.distributed.ProcessGroup.unbox(boxed_group)._get_backend(device)


def work_from(future: Any) -> Any:
    return _C._distributed_c10d._create_work_from_future(future)


def let_python_finish_works(job_of: Callable[[Any], Any]) -> None:
    """A work that is made from a future has no timeout, no source, and hides the future's error."""
    work_type: Any = torch.distributed.Work
    wait, source_rank = work_type.wait, work_type._source_rank

    def wait_for_job(work: Any, *args: Any, **kwargs: Any) -> bool:
        if (job := job_of(work)) is None:
            return wait(work, *args, **kwargs)
        job.wait(*args, **kwargs)
        return wait(work)

    def source_of_job(work: Any) -> int:
        return source_rank(work) if (job := job_of(work)) is None else job.source

    work_type.wait = wait_for_job
    work_type._source_rank = work_type.source_rank = source_of_job


def watch_backends(watch: Callable[[Any, Any], None]) -> None:
    """It is shown each group and its back end. What makes a back end is not told the group."""
    group_type: Any = torch.distributed.ProcessGroup
    register = group_type._register_backend

    def register_and_show(group: Any, device: Any, backend_type: Any, backend: Any = None) -> None:
        register(group, device, backend_type, backend)
        watch(group, backend)

    group_type._register_backend = register_and_show


def watch_premul_factors(watch: Callable[[Any], None]) -> None:
    """It is shown the factor of each `PREMUL_SUM`, which the boxed `ReduceOp` does not give."""
    dist: Any = torch.distributed

    def showing(method: Callable[..., Any]) -> Callable[..., Any]:
        def show_and_call(*args: Any, **kwargs: Any) -> Any:
            for argument in (*args, *kwargs.values()):
                op = getattr(argument, "reduceOp", argument)
                if type(op) is dist.ReduceOp and op == dist.ReduceOp.PREMUL_SUM:
                    watch(op.__getstate__()[1])
            return method(*args, **kwargs)

        return show_and_call

    for name in vars(dist.ProcessGroup).copy():
        if "reduce" in name and not name.startswith("__"):
            setattr(dist.ProcessGroup, name, showing(getattr(dist.ProcessGroup, name)))


# The fused collectives use the forms that return a new tensor, which `torch.compile` can trace.

_functional = torch.ops._c10d_functional


def all_reduce(tensor: Tensor, group: Any) -> Tensor:
    return _functional.wait_tensor(_functional.all_reduce(tensor, "sum", group.group_name))


def reduce_scatter(tensor: Tensor, group: Any) -> Tensor:
    pending = _functional.reduce_scatter_tensor(tensor, "sum", group.size(), group.group_name)
    return _functional.wait_tensor(pending)


def all_gather(tensor: Tensor, group: Any) -> Tensor:
    pending = _functional.all_gather_into_tensor(tensor, group.size(), group.group_name)
    return _functional.wait_tensor(pending)


def all_to_all(tensor: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    pending = _functional.all_to_all_single(tensor, received, sent, group.group_name)
    return _functional.wait_tensor(pending)


def has_values(tensor: Tensor) -> bool:
    """One that is being traced has a shape alone."""
    return not torch._subclasses.fake_tensor.is_fake(tensor)
