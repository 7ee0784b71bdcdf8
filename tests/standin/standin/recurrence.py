"""The prefill of recurrent layers. Decoding runs vLLM's own kernels, which place the states."""

import itertools

from vllm.model_executor.layers.mamba import short_conv
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn
from vllm.model_executor.layers.mamba.ops.cpu.causal_conv1d import causal_conv1d_fn_cpu


def install():
    qwen_gdn_linear_attn.fla_chunk_gated_delta_rule = gated_delta_rule
    qwen_gdn_linear_attn.causal_conv1d_fn = short_conv.causal_conv1d_fn = causal_conv1d_fn_cpu


def gated_delta_rule(*, q, k, v, g, beta, initial_state, cu_seqlens, core_attn_out=None, **options):
    """Token by token. Return the outputs, and each request's state after its last token."""
    assert not options["use_qk_l2norm_in_kernel"]
    repeats = v.shape[2] // q.shape[2]
    q, k = (x[0].float().repeat_interleave(repeats, 1) for x in (q * q.shape[-1] ** -0.5, k))
    buffer = v.new_empty(v.numel()) if core_attn_out is None else core_attn_out.flatten()
    out, states = buffer[: v.numel()].view(v.shape), initial_state.float().clone()
    for state, (begin, end) in zip(states, itertools.pairwise(cu_seqlens.tolist()), strict=False):
        for token in range(begin, end):
            state *= g[0, token, :, None, None].exp()
            error = v[0, token] - (state @ k[token, :, :, None])[..., 0]
            state += (beta[0, token, :, None] * error)[..., None] * k[token, :, None]
            out[0, token] = (state @ q[token, :, :, None])[..., 0]
    return out, states
