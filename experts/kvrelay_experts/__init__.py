"""Attention-FFN disaggregation: a pool of workers serves a mixture-of-experts model's experts.

`attention/` runs in each rank of an engine:

    loader      builds the model without the experts' weights
    layer       replaces vLLM's expert layer, and cuts each batch into micro-batches
    ffn_client  calls the workers, and repeats a failed call on a replica
    link        gets the map of workers from the sidecar

`worker/` is the process that `kvrelay ffn` runs:

    model       loads one shard of the experts
    server      reads and validates each call
    executor    batches the calls, and computes them
    membership  reports to the control plane, which assigns the shard

Experts hold no request state, so a call can be repeated on any replica at any time.

This package is internal, and any name in it may change. Only its `vllm.general_plugins` entry
point and `--load-format kvrelay_experts` are public.
"""
