"""Data-parallel training under `torchrun`. Without it, the world size is 1."""

import atexit
import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from edge_asd.errors import EdgeAsdError

T = TypeVar("T")


def get_rank() -> int:
    return int(os.environ.get("RANK", 0))


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def get_device() -> torch.device:
    """Return the training device of this process."""
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cpu")


def run_on_rank_zero(function: Callable[[], T]) -> T:
    """Call `function` on rank 0 only, and broadcast its result, EdgeAsdError or OSError to all ranks."""
    if get_world_size() == 1:
        return function()
    _ensure_process_group()
    result: list[Any] = [None]
    try:
        result = [function() if get_rank() == 0 else None]
    except (EdgeAsdError, OSError) as error:
        result = [error]
    distributed.broadcast_object_list(result)
    if isinstance(result[0], Exception):
        raise result[0]
    return result[0]


def all_reduce_mean(tensors: Iterable[torch.Tensor]) -> None:
    """Replace each tensor, in place, by its mean over all ranks."""
    if get_world_size() == 1:
        return
    _ensure_process_group()
    tensors = list(tensors)
    flat = torch.cat([tensor.flatten().float() for tensor in tensors])
    distributed.all_reduce(flat)
    for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(total.view_as(tensor) / get_world_size())


def _ensure_process_group() -> None:
    if not distributed.is_initialized():
        if get_device().type == "cuda":
            torch.cuda.set_device(get_device())
        # The other ranks block while rank 0 runs a teacher over the whole dataset.
        distributed.init_process_group(timeout=timedelta(days=1))
        atexit.register(distributed.destroy_process_group)
