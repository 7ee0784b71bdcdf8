"""Attention-FFN disaggregation: a mixture-of-experts model's experts, served by a shared pool.

    attention/  in each rank of an engine         worker/  a process of its own
      loader    builds the model without them       model    loads one shard of them
      layer     routes here, and cuts the batch     kernel   batches calls, and computes
      pool      calls, and repeats on a replica     server   checks each call
      link      learns the map from the sidecar     member   speaks to the control plane

Experts hold no request state, so a call can be made again anywhere, at any time.
"""
