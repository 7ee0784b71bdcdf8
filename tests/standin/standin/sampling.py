"""Short cuts for the kernels that scan the whole vocabulary, which is slow in the interpreter."""

import functools

from vllm.v1.worker.gpu.sample import logprob, sampler


def install():
    sampler.gumbel_sample = functools.partial(sample, sampler.gumbel_sample)
    logprob.compute_token_logprobs = token_logprobs


def sample(gumbel_sample, logits, requests, temperature, *args, **kwargs):
    """A batch with any randomness in it still goes to vLLM's kernel."""
    if temperature[requests.long()].any() or kwargs.get("bias") is not None:
        return gumbel_sample(logits, requests, temperature, *args, **kwargs)
    return logits.argmax(-1)


def token_logprobs(logits, token_ids):
    return logits.float().log_softmax(-1).gather(1, token_ids.long())
