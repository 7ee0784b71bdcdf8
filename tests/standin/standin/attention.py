"""Paged attention in PyTorch. Each function takes the arguments of the kernel that it replaces.

They read and write the cache only through vLLM's own views, block tables and slot mappings, so a
byte that a transfer has put in the wrong place changes the output as it would on a GPU.
"""

import itertools

import torch
from vllm import _custom_ops
from vllm.v1.attention.backends import triton_attn
from vllm.v1.attention.backends.mla import triton_mla
from vllm.v1.attention.ops import merge_attn_states, triton_merge_attn_states


def install():
    triton_attn.unified_attention = attend
    triton_attn.triton_reshape_and_cache_flash = store
    triton_mla.decode_attention_fwd = attend_to_latents
    _custom_ops.concat_and_cache_mla = store_latents
    _custom_ops.gather_and_maybe_dequant_cache = gather_latents
    triton_merge_attn_states.merge_attn_states = merge_attn_states._merge_attn_states_torch


def attend(*, q, k, v, out, cu_seqlens_q, seqused_k, softmax_scale, block_table, **options):
    assert options["causal"] is True
    for unsupported in ("sinks", "alibi_slopes", "mm_prefix_range"):
        assert options[unsupported] is None, f"the stand-in attention has no {unsupported}"
    assert not options["softcap"] and options["chunk_lookback"] < 0
    reach = options["window_size"][0]  # How many tokens back a query sees, or -1 for all.

    queries = itertools.pairwise(cu_seqlens_q.tolist())
    for blocks, length, (begin, end) in zip(block_table, seqused_k.tolist(), queries, strict=False):
        if begin == end:
            continue
        first_query = length - (end - begin)
        # Blocks before the window may hold anything, so they are not even read.
        first_key = max(0, first_query - reach) if reach >= 0 else 0
        keys, values = (read(cache, blocks, first_key, length).float() for cache in (k, v))
        if k.itemsize == 1:
            keys, values = keys * options["k_descale"][0, 0], values * options["v_descale"][0, 0]
        distance = torch.arange(first_query, length)[:, None] - torch.arange(first_key, length)
        visible = (distance >= 0) & ((distance <= reach) | (reach < 0))
        by_head = (x.transpose(0, 1)[None] for x in (q[begin:end].float(), keys, values))
        out[begin:end] = torch.nn.functional.scaled_dot_product_attention(
            *by_head, visible, scale=softmax_scale, enable_gqa=True
        )[0].transpose(0, 1)


def store(keys, values, key_cache, value_cache, slots, kv_cache_dtype, k_scale, v_scale):
    for new, cache, scale in ((keys, key_cache, k_scale), (values, value_cache, v_scale)):
        write(cache, slots, new / scale if cache.itemsize == 1 else new)


def attend_to_latents(q, cache, _values, out, lse, tables, lengths, _, _splits, scale, *__, **___):
    """MLA's decoding: one query a request, whose keys are the latents and values their start."""
    for row, length in enumerate(lengths.tolist()):
        latents = read(cache, tables[row], 0, length)[:, 0].float()
        scores = q[row].float() @ latents.T * scale
        out[row] = scores.softmax(-1) @ latents[:, : out.shape[-1]]
        lse[row] = scores.logsumexp(-1)


def store_latents(kv_c, k_pe, cache, slots, kv_cache_dtype, scale, **_):
    assert cache.itemsize > 1, "the stand-in MLA has no quantized cache"
    write(cache, slots, torch.cat([kv_c, k_pe], -1))


def gather_latents(*, src_cache, dst, block_table, cu_seq_lens, seq_starts, **_):
    rows = itertools.pairwise(cu_seq_lens.tolist())
    for blocks, start, (begin, end) in zip(block_table, seq_starts.tolist(), rows, strict=False):
        dst[begin:end] = read(src_cache, blocks, start, start + end - begin)


def read(cache, blocks, start, end):
    """One request's tokens from `start` to `end`, out of a cache indexed by block and token."""
    positions, block_size = torch.arange(start, end), cache.shape[1]
    return cache[blocks[positions // block_size].long(), positions % block_size]


def write(cache, slots, tokens):
    rows, block_size = (slots >= 0).nonzero()[:, 0], cache.shape[1]  # Padding has slot -1.
    cache[slots[rows] // block_size, slots[rows] % block_size] = tokens[rows].to(cache.dtype)
