"""DeepSeek's sparse attention in PyTorch, on vLLM's own cache specs and byte formats."""

import itertools

import torch
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.sparse_attn_indexer import SparseAttnIndexer
from vllm.model_executor.models import deepseek_v2
from vllm.v1.attention.backends.mla import indexer, xpu_mla_sparse

from standin.attention import read, write

FP8, FP8_MAX = torch.float8_e4m3fn, 448


def install():
    SparseAttnIndexer.forward = choose_tokens
    # Queries stay exact. Rounded, they would turn a batch's last bits into other chosen tokens.
    deepseek_v2.per_token_group_quant_fp8 = lambda q, *_, **__: (q, torch.ones(len(q), 1))
    indexer.DeepseekV32IndexerMetadataBuilder.build = (
        lambda self, common_prefix_len, common_attn_metadata, **_: common_attn_metadata
    )


def quantize(x):
    """To eight bits, with a power of two as the scale of each row."""
    scale = (x.float().abs().amax(-1, keepdim=True).clamp(min=1e-4) / FP8_MAX).log2().ceil().exp2()
    return (x / scale).to(FP8), scale


def choose_tokens(self, hidden_states, q, k, weights):
    """Cache the indexer's keys, and find the earlier tokens that each query scores highest."""
    chosen, batch = self.topk_indices_buffer, get_forward_context().attn_metadata
    if not isinstance(batch, dict):
        return chosen
    batch, cache = batch[self.k_cache.prefix], self.k_cache.kv_cache
    # A page has all of its keys, and then all of their scales.
    size, pages = cache.shape[1], cache.flatten(1)
    keys = pages[:, : size * self.head_dim].unflatten(1, (size, self.head_dim))
    scales = pages[:, size * self.head_dim :].view(torch.float32)
    slots = batch.slot_mapping[: batch.num_actual_tokens]
    new_keys, new_scales = quantize(k[: len(slots)])
    write(keys, slots, new_keys.view(torch.uint8))
    write(scales, slots, new_scales[:, 0])

    chosen[: len(hidden_states)] = -1
    queries = itertools.pairwise(batch.query_start_loc.tolist())
    tables = batch.block_table_tensor
    for blocks, length, (begin, end) in zip(tables, batch.seq_lens.tolist(), queries, strict=False):
        past = read(keys, blocks, 0, length).view(FP8).float()
        past *= read(scales, blocks, 0, length)[:, None]
        scores = ((q[begin:end].float() @ past.T).relu() * weights[begin:end, :, None]).sum(1)
        is_later = torch.arange(length - (end - begin), length)[:, None] < torch.arange(length)
        best = scores.masked_fill(is_later, -torch.inf).sort(descending=True, stable=True)
        count = min(length, self.topk_tokens)
        chosen[begin:end, :count] = best.indices.masked_fill(best.values.isneginf(), -1)[:, :count]
    return chosen


class Attention(xpu_mla_sparse.XPUMLASparseImpl):
    def forward_mqa(self, q, cache, batch, layer):
        """Each query attends to the tokens that the indexer chose for it."""
        q = torch.cat(q, -1) if isinstance(q, tuple) else q
        chosen = self.topk_indices_buffer[: len(q)].long()
        tokens, size = chosen.clamp(min=0), cache.shape[1]
        requests = batch.req_id_per_token[: len(q), None].long()
        latents = cache[batch.block_table[requests, tokens // size].long(), tokens % size]
        scores = (q @ latents.mT * self.scale).masked_fill(chosen[:, None] < 0, -torch.inf)
        return scores.softmax(-1) @ latents[..., : self.kv_lora_rank], None


class Backend(xpu_mla_sparse.XPUMLASparseBackend):
    """Of vLLM's sparse backends, this is the one that needs no compiled library."""

    get_impl_cls = staticmethod(lambda: Attention)
