"""Whether one engine's KV cache can be cut and joined to fill another's.

Two engines pair if their fingerprints are equal in all but the shape of the cache, and if their
topologies, which describe that shape, can be converted.
"""

import copy
from collections.abc import Iterator

from kvrelay.v1 import types_pb2 as types
from kvrelay_core.names import word

_SUPERSEDED = {"tensor_parallel_size", "block_size", "block_shape", "layers", "layout", "topology"}
"""The fingerprint fields that may differ, because the topologies are compared in their place.
Only released connectors send the last one, which is a digest of the topology."""

_SYNONYMS: dict[tuple[str, str | None], str] = {("kv_cache_dtype", "fp8"): "fp8_e4m3"}
"""The usual spelling of each value that an operator can spell in two ways."""

_Difference = tuple[str, object, object, str]
"""A field, its value on each engine, and why that matters if it is not plain."""


def mismatch(prefill: types.Engine, decode: types.Engine) -> str:
    """Why `decode` cannot use `prefill`'s KV, naming the field and both values, or ""."""
    for name in sorted({*prefill.fingerprint, *decode.fingerprint} - _SUPERSEDED):
        ours, theirs = prefill.fingerprint.get(name), decode.fingerprint.get(name)
        if name == "media" and not (ours and theirs):
            continue  # One is a released engine or takes only text, so they exchange only text.
        if _SYNONYMS.get((name, ours), ours) != _SYNONYMS.get((name, theirs), theirs):
            return _explain((name, ours, theirs, ""))
    return topology_mismatch(prefill.topology, decode.topology)


def topology_mismatch(prefill: types.Topology, decode: types.Topology) -> str:
    """Why KV cannot be converted from one topology to the other, or "" if it can."""
    differences = (d for d in _comparisons(prefill, decode) if d[1] != d[2])
    if len(decode.stage_layers) > 1:
        return (
            f"pipeline_parallel_size is {len(prefill.stage_layers)} for prefill and "
            f"{len(decode.stage_layers)} for decode: only a prefill engine can have stages"
        )
    return next(map(_explain, differences), "")


def paired_formats(
    prefill: types.Topology, decode: types.Topology
) -> list[tuple[types.PageFormat, types.PageFormat]]:
    """The engines' page formats, side by side.

    A format's `sharding` says more finely how a page can be cut than its `heads` and `packing` do,
    and replaces them here if both engines send it. Released connectors do not send it.
    """
    pairs = copy.deepcopy(list(zip(prefill.formats, decode.formats, strict=False)))
    for pair in pairs:
        both_know = all(page.HasField("sharding") for page in pair)
        for page in pair:
            if both_know:
                page.heads, page.packing = page.sharding.heads, page.sharding.packing
            else:
                page.ClearField("sharding")
    return pairs


def _comparisons(prefill: types.Topology, decode: types.Topology) -> Iterator[_Difference]:
    """Everything that must be equal. A cause comes before its effects, so that it is reported."""
    yield "layers", len(prefill.layers), len(decode.layers), ""
    yield "layer_names", prefill.names_digest, decode.names_digest, ""
    pairs = paired_formats(prefill, decode)
    for page, other in pairs:
        if page.packing == types.PACKING_RANK and not _have_sections(page, other):
            state = page.retention == types.RETENTION_STATE
            why = f"{'recurrent state' if state else 'this KV format'} cannot be cut by head"
            yield "tensor_parallel_size", prefill.tp_size, decode.tp_size, why
    for ours, theirs in pairs:
        yield from _page_comparisons(ours, theirs)
    yield "layer_formats", list(prefill.layers), list(decode.layers), ""


def _page_comparisons(ours: types.PageFormat, theirs: types.PageFormat) -> Iterator[_Difference]:
    retention, packing = types.Retention.DESCRIPTOR, types.Packing.DESCRIPTOR
    yield "retention", word(retention, ours.retention), word(retention, theirs.retention), ""
    yield "window", ours.window, theirs.window, ""
    yield "kv_cache_group", ours.group, theirs.group, ""
    yield "kv_packing", word(packing, ours.packing), word(packing, theirs.packing), ""
    if _have_sections(ours, theirs):
        yield "state_sections", _sections(ours), _sections(theirs), ""
        return
    yield "kv_heads", ours.heads, theirs.heads, ""
    if ours.retention == types.RETENTION_STATE and ours.HasField("sharding"):
        # A state is one page whatever its block size, which prefix caching and the longest
        # prompt decide. Only released connectors, which send no sharding, need equal sizes.
        yield "row_size", ours.row_size, theirs.row_size, ""
        yield "rows_per_block", ours.rows, theirs.rows, "a ring buffer moves whole"
        return
    if ours.retention != types.RETENTION_FULL:
        why = "windows and recurrent state move in whole blocks"
        yield "block_size", ours.block_size, theirs.block_size, why
    if ours.packing != types.PACKING_TOKEN:
        split = any(page.kernel_block_size != page.block_size for page in (ours, theirs))
        name, why = "kernel_block_size" if split else "block_size", "blocks are packed"
        yield name, ours.kernel_block_size, theirs.kernel_block_size, why
        yield "layout", _order(ours), _order(theirs), why
        yield "rows_per_block", ours.rows, theirs.rows, ""
    yield "row_size", ours.row_size, theirs.row_size, ""


def _have_sections(*pages: types.PageFormat) -> bool:
    return all(page.sharding.sections for page in pages)


def _sections(page: types.PageFormat) -> list[tuple[int, int]]:
    return [(section.size, section.max_shares) for section in page.sharding.sections]


def _order(page: types.PageFormat) -> str:
    return "NHC" if page.heads_interleaved else "HNC"


def _explain(difference: _Difference) -> str:
    name, ours, theirs, why = difference
    return f"{name} differs: {ours} for prefill, {theirs} for decode" + (why and f" ({why})")
