"""Many processes under torchrun. With one process, everything here does nothing."""

import os
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

WAIT_LIMIT = timedelta(hours=6)  # One process may wait for another's whole share of the encoding.


def join_processes(device: torch.device) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        # The store outlives a restart by torchrun, and still holds the addresses of the dead workers.
        store, place, count = next(dist.rendezvous("env://", timeout=WAIT_LIMIT))
        store = dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo", store=store, rank=place, world_size=count, timeout=WAIT_LIMIT
        )


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def own_share(indices: Tensor) -> Tensor:
    """This process's consecutive part of `indices`."""
    return indices.tensor_split(world_size())[rank()]


def sum_over_processes(tensors: list[Tensor]) -> None:
    """Replace each tensor, in place, by its sum over processes."""
    if world_size() > 1:
        flat = torch.cat([tensor.flatten().float() for tensor in tensors])
        dist.all_reduce(flat)
        for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(total.view_as(tensor))


def copy_from_first_process(tensors: Iterable[Tensor]) -> None:
    """Unlike machines may solve for unlike starts, and after that only gradients are exchanged."""
    if world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def from_first_process(value: Any) -> Any:
    """Make all processes agree on a decision, whatever their rounding."""
    holder = [value]
    if world_size() > 1:
        dist.broadcast_object_list(holder)
    return holder[0]
