"""Tells whether tensors are equal, at the speed of their memory and without moving them.

A tensor's bytes are taken as rows of 64-bit words, and the columns are added up. The width is a
prime, so that moving data by any usual size changes the sums. They are the same on every device.
This is for telling states apart: stored bytes are guarded by CRC-32.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch

_COLUMNS = 1021
_ROW_BYTES = 8 * _COLUMNS


def digest(data: Any) -> int:
    """A hash of some bytes, small enough for a tensor to hold it and its negative."""
    return int.from_bytes(hashlib.sha256(data).digest()[:7], "big")


def of_tensors(tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """It waits once for each GPU."""
    by_device = defaultdict(list)
    for name, tensor in tensors.items():
        by_device[tensor.device].append(name)
    found = {}
    for device, names in by_device.items():
        sums = torch.zeros(len(names), 2, _COLUMNS, dtype=torch.int64, device=device)
        for name, (columns, rest) in zip(names, sums, strict=True):
            _add_up(tensors[name], columns, rest)
        on_host = bytearray(sums.nbytes)
        torch.frombuffer(on_host, dtype=torch.int64).copy_(sums.view(-1))
        for index, name in enumerate(names):
            found[name] = digest(on_host[2 * index * _ROW_BYTES : 2 * (index + 1) * _ROW_BYTES])
    return found


def _add_up(tensor: torch.Tensor, columns: torch.Tensor, rest: torch.Tensor) -> None:
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1 or flat.storage_offset() * flat.element_size() % 8:
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    if rows := len(data) // _ROW_BYTES:
        torch.sum(data[: rows * _ROW_BYTES].view(torch.int64).view(rows, -1), 0, out=columns)
    rest.view(torch.uint8)[: len(data) % _ROW_BYTES] = data[rows * _ROW_BYTES :]
