"""The routing and the experts of a mixture-of-experts layer, in PyTorch."""

import functools

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)


def install():
    _custom_ops.topk_softmax = functools.partial(route, lambda logits: logits.softmax(-1))
    _custom_ops.topk_sigmoid = functools.partial(route, torch.sigmoid)
    UnquantizedFusedMoEMethod.forward_native = run_experts
    UnquantizedFusedMoEMethod.is_monolithic = False


def route(score, weights, ids, _rows, logits, renormalize=False, e_score_correction_bias=None, **_):
    """Fill `ids` with each token's best experts, and `weights` with their scores."""
    scores = score(logits.float())
    biased = scores if e_score_correction_bias is None else scores + e_score_correction_bias
    ids[:] = biased.topk(ids.shape[1]).indices
    weights[:] = scores.gather(1, ids.long())
    if renormalize:
        weights /= weights.sum(-1, keepdim=True)


def run_experts(method, layer, x, topk_weights, topk_ids, **_):
    assert layer.activation.value == "silu" and layer.expert_map is None
    assert not method.moe.has_bias
    out = torch.zeros_like(x)
    for expert in topk_ids.unique().tolist():
        rows, choice = (topk_ids == expert).nonzero(as_tuple=True)
        weight = topk_weights[rows, choice, None].to(x.dtype)
        before, after = (weight, 1) if layer.apply_router_weight_on_input else (1, weight)
        gate, up = (x[rows] * before @ layer.w13_weight[expert].T).chunk(2, -1)
        down = (torch.nn.functional.silu(gate) * up) @ layer.w2_weight[expert].T
        out.index_add_(0, rows, down * after)
    return out
