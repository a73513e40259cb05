"""The back end of a process group, and the name by which a fused collective finds that group."""

import weakref
from typing import Any

import torch.distributed as dist

from npujax.torch import _private
from npujax.torch._report import events


class ProcessGroupHCCL(dist.ProcessGroupGloo):
    class Options(dist.ProcessGroupGloo.Options):
        """`hccl_config["group_name"]` names the group. The rest tunes a card, and has no effect."""

        hccl_config: dict[str, Any] | None = None  # MindSpeed asks the class whether it has this.

        def __init__(self, is_high_priority_stream: bool = False) -> None:
            super().__init__("hccl")  # type: ignore[call-arg]
            self.is_high_priority_stream = is_high_priority_stream
            self.hccl_config = {}
            self.global_ranks_in_group: list[int] = []
            self.group_id = ""

    comm_name = ""
    has_communicated = False

    def get_hccl_comm_name(self, rankid: int, init_comm: bool = True) -> str:
        """It is the same on every rank, whatever `rankid` is."""
        if rankid < 0:
            raise RuntimeError(f"Invalid rank {rankid}: it must not be negative")
        self.has_communicated |= bool(init_comm)
        return self.comm_name if self.has_communicated else ""


# C++ alone would keep a back end, and give it back as a plain `ProcessGroupGloo`.
_backends: weakref.WeakKeyDictionary[Any, ProcessGroupHCCL] = weakref.WeakKeyDictionary()


def register() -> None:
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
    dist.is_hccl_available = dist.is_gloo_available  # type: ignore[attr-defined]
    _private.collectives.watch_backends(_keep)


def _create(place: Any, options: Any) -> ProcessGroupHCCL:
    backend = ProcessGroupHCCL(place.store, place.group_rank, place.group_size, place.timeout)
    config = getattr(options, "hccl_config", {})
    backend.comm_name = config.get("group_name", f"group_name_{place.group_id}")
    if not dist.is_initialized():  # This is the default group, whose ranks are the job's.
        events.joined_as(place.group_rank)
    return backend


def _keep(group: Any, backend: Any) -> None:
    if isinstance(backend, ProcessGroupHCCL):
        _backends[group] = backend


def named(hcom: str) -> dist.ProcessGroup:
    """The latest, since a destroyed group that something still holds may have had the name too."""
    for group, backend in reversed(list(_backends.items())):
        if backend.comm_name == hcom:
            return group
    raise RuntimeError(
        f"hcom must name a process group, but got {hcom!r}. Get the name from"
        ' group._get_backend(torch.device("npu")).get_hccl_comm_name(rank)'
    )
