"""Many processes under torchrun. With one process, everything here does nothing."""

import os
import time
import uuid
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

WAIT_LIMIT = timedelta(hours=6)  # One process may wait for another's whole share of the encoding.
POLL_SECONDS = 0.05


def join_processes(device: torch.device) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        store, place, count = next(dist.rendezvous("env://", timeout=WAIT_LIMIT))
        store = dist.PrefixStore(_agree_on_attempt(store, place, count), store)
        dist.init_process_group(
            "nccl" if on_gpu else "gloo", store=store, rank=place, world_size=count, timeout=WAIT_LIMIT
        )


def _agree_on_attempt(store: dist.Store, place: int, count: int) -> str:
    """A key prefix that only the living workers share.

    torchrun's store outlives a restart and still holds the dead workers' addresses. Its restart count
    is no help, since each agent keeps its own. So every worker posts a new token, and rank 0 answers
    tokens with its own until all have replied.
    """
    token = uuid.uuid4().hex
    if place:
        store.set(f"waiting/{place}", token)
        attempt = store.get(f"answer/{token}").decode()
        store.add(f"joined/{attempt}", 1)
        return attempt
    while store.add(f"joined/{token}", 0) < count - 1:
        for other in range(1, count):
            store.set(f"answer/{store.get(f'waiting/{other}').decode()}", token)
        time.sleep(POLL_SECONDS)
    return token


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


def own_share(indices: Tensor) -> Tensor:
    """This process's consecutive part of `indices`. An idle one repeats the first, to have work to mask."""
    share = indices.tensor_split(world_size())[rank()]
    return share if len(share) else indices[:1]


def is_idle(count: int) -> bool:
    """Whether `count` inputs are too few for this process to get one."""
    return rank() >= count


def gather(own: Tensor, count: int) -> Tensor:
    """All `count` rows, given those of `own_share`. Gradients flow through this process's rows."""
    if world_size() == 1:
        return own
    places = torch.arange(count).tensor_split(world_size())[rank()]
    own = own[: len(places)]
    everyone = own.new_zeros(count, *own.shape[1:])
    everyone[places] = own.detach()
    dist.all_reduce(everyone)
    # DistributedDataParallel averages gradients, but each row's comes from one process alone.
    return everyone.index_put((places,), own + (world_size() - 1) * (own - own.detach()))


def summed(values: Tensor) -> Tensor:
    if world_size() > 1:
        dist.all_reduce(values)
    return values


def broadcast(tensors: Iterable[Tensor]) -> None:
    """Overwrite each tensor with rank 0's."""
    if world_size() > 1:
        for tensor in tensors:
            dist.broadcast(tensor, 0)


def from_first_process(value: Any) -> Any:
    """Make all processes agree on a decision, whatever their rounding."""
    holder = [value]
    if world_size() > 1:
        dist.broadcast_object_list(holder)
    return holder[0]
