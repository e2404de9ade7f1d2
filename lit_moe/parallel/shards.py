"""Treating plain tensors and DTensors, which the strategies split along their first axis, alike."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def is_sharded(tensor: object) -> bool:
    """Say whether this is a DTensor, without the half second that importing its module takes."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """Return this rank's part, sharing its memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """Return all the parts, joined. Every rank must call this."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def all_rows(rows: Tensor) -> Tensor:
    """Return every rank's plain `[rows, ...]`, one after the other. Every rank must call this, with the same shape."""
    parts = [rows.new_empty(rows.shape) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, rows.contiguous())
    return torch.cat(parts)


def split_like(tensor: Tensor, model: Any) -> Tensor:
    """Split a tensor that every rank has in the way that `model` is split. It reads only this rank's part."""
    if not is_sharded(model):
        return tensor
    part = tensor.narrow(0, first_row(model), len(local(model))).to(model.device, copy=True)
    return type(model).from_local(part, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())


def first_row(tensor: Any) -> int:
    """Return the index, in the whole tensor, of this rank's first row."""
    mesh = tensor.device_mesh
    return min(-(-len(tensor) // mesh.size()) * mesh.get_local_rank(), len(tensor))


@torch.no_grad()
def total_norm(tensors: Iterable[Any]) -> Tensor:
    """Return the 2-norm of all the tensors as one vector: each shard counts once, and so does each replicated one."""
    tensors = list(tensors)
    shards = [tensor for tensor in tensors if is_sharded(tensor)]
    total = _sum_of_squares([tensor for tensor in tensors if not is_sharded(tensor)])
    if shards:
        theirs = _sum_of_squares([local(shard) for shard in shards])
        dist.all_reduce(theirs, group=shards[0].device_mesh.get_group())
        total = total + theirs
    return total.sqrt()


def _sum_of_squares(tensors: list[Tensor]) -> Tensor:
    if tensors and tensors[0].is_cpu:
        # A dot product is threaded, and several times faster than a norm.
        return torch.stack([torch.vdot(flat, flat) for flat in map(torch.flatten, tensors)]).sum()
    return torch.nn.utils.get_total_norm(tensors).square()
