"""What a recurrent state consists of, so that unequal tensor-parallel sizes can exchange it.

A rank keeps its share of each of a layer's states in one run of bytes. For a gated delta net whose
convolution remembers two tokens, and with the default VLLM_SSM_CONV_STATE_LAYOUT, that is

    | Q 0 | K 0 | V 0 | Q 1 | K 1 | V 1 | temporal state |

Each of these is a section. vLLM's newer releases describe them as the components of a spec.
"""

from collections.abc import Iterator
from typing import Any

import torch

from kvrelay.v1.types_pb2 import Section


def sections_of(spec: Any, tp_size: int) -> list[Section]:
    """The sections in memory order, or none if vLLM does not account for every byte."""
    if not getattr(spec, "component_specs", None):
        return []
    page = torch.empty(1, 1, 1, spec.state_content_size_bytes, dtype=torch.int8, device="meta")
    sections, covered = [], 0
    for offset, size, max_shares in sorted(_runs(spec, page)):
        shares = min(tp_size, max_shares or tp_size)
        if offset != covered or max(tp_size, max_shares) % shares:
            return []
        sections.append(Section(size=size * shares, max_shares=max_shares))
        covered += size
    return sections if covered == page.numel() else []


def _runs(spec: Any, view: torch.Tensor) -> Iterator[tuple[int, int, int]]:
    """Each run of bytes that has one piece for each head: its offset, size and most shares.

    `view` is `[block, head, row, content]`, and ranks share out its heads.
    """
    if hasattr(spec, "components"):
        for part, part_view in zip(
            spec.components.values(), spec.split(view).values(), strict=True
        ):
            yield from _runs(part, part_view)
        return
    [heads] = view
    for run in [heads] if heads.is_contiguous() else heads.unbind(1):
        if run.is_contiguous():
            yield int(run.storage_offset()), run.numel(), spec.max_tp_shards or 0
