"""Scattered byte ranges as rows of a table, so that one kernel can gather or scatter them all."""

import math

import torch

from kvrelay_connector.layout.ranges import Ranges


def widest_row(piece_bytes: int, *all_ranges: Ranges) -> int:
    """The most bytes in a row, if a piece and every range are to be made of whole rows."""
    return math.gcd(piece_bytes, *(n for it in all_ranges for n in (it.length, *it.starts)))


def as_table(data: torch.Tensor, width: int) -> torch.Tensor:
    """A view of flat bytes as rows of `width`."""
    return data[: len(data) // width * width].view(-1, width)


def row_indices(ranges: Ranges, width: int) -> torch.Tensor:
    """The rows of such a table that the ranges cover, in order. The tensor is on the host."""
    firsts = torch.tensor(ranges.starts, dtype=torch.int64, device="cpu") // width
    return (firsts[:, None] + torch.arange(ranges.length // width, device="cpu")).flatten()
