"""Start-up: each worker describes its rank, and the scheduler merges those into an `Engine`."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorHandshakeMetadata
from vllm.distributed.parallel_state import get_pp_group, get_tp_group
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvrelay.v1.types_pb2 import (
    FEATURE_LOANS,
    FEATURE_PACING,
    FEATURE_TAILS,
    BlockGroup,
    Engine,
    Rank,
    RankCache,
)
from kvrelay_connector.adapter.fingerprint import Scale, fingerprint, scale_fields, scales_of
from kvrelay_connector.adapter.layer_hooks import LayerHooks
from kvrelay_connector.adapter.media import media_hashing
from kvrelay_connector.adapter.pacing import obstacle_to_pacing, tokens_in_a_step
from kvrelay_connector.adapter.sharding import layer_specs
from kvrelay_connector.adapter.striping import obstacle_to_stripes
from kvrelay_connector.adapter.vllm_versions import cache_groups
from kvrelay_connector.layout.groups import Groups
from kvrelay_connector.layout.read_plan import topology_of
from kvrelay_connector.memory.tensors import map_caches
from kvrelay_connector.transport.listener import Host, host_name, open_listener
from kvrelay_connector.transport.registry import offered
from kvrelay_connector.worker.connector_worker import ConnectorWorker
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.engine_config import ConnectorConfig


@dataclass
class RankHandshake(KVConnectorHandshakeMetadata):
    """What vLLM carries from each worker to the scheduler at start-up."""

    rank: Rank
    incarnation: str
    fingerprint: dict[str, str]
    scales: set[Scale]
    cache: RankCache
    sees_every_layer: bool


def start_worker(
    vllm: VllmConfig,
    caches: KVCacheConfig,
    tensors: Mapping[str, torch.Tensor],
    config: ConnectorConfig,
) -> tuple[ConnectorWorker, RankHandshake, LayerHooks]:
    """Start serving this rank's cache. The handshake is for the scheduler."""
    parallel = vllm.parallel_config
    specs = layer_specs(vllm, cache_groups(vllm, caches))
    cache = map_caches(tensors, specs, caches.num_blocks, parallel.tensor_parallel_size)

    stage, shard = get_pp_group(), get_tp_group()
    # The index on this server, which is what vLLM's X-data-parallel-rank header takes.
    dp = parallel.data_parallel_rank_local or 0
    rank = Rank(dp=dp, pp=stage.rank_in_group, tp=shard.rank_in_group)
    per_host = stage.world_size * shard.world_size // parallel.nnodes_within_dp
    rank_on_host = rank.dp * per_host + (rank.pp * shard.world_size + rank.tp) % per_host
    if parallel.nnodes_within_dp > 1 or parallel.use_ray:
        host = Host(host_name(on_ray=parallel.use_ray), parallel.node_rank, config)
        config = host.own_config(first=stage.broadcast_object(shard.broadcast_object(host)))
    credentials = ClusterCredentials.from_env()
    listener, address = open_listener(config, credentials, rank_on_host)
    rank.address = str(address)
    incarnation = stage.broadcast_object(shard.broadcast_object(secrets.token_hex(8)))

    worker = ConnectorWorker(
        cache,
        listener,
        credentials,
        incarnation=incarnation,
        tp_rank=rank.tp,
        transport=config.transport,
    )
    fields, scales = fingerprint(vllm, caches, tensors), scales_of(vllm, cache.layer_index)
    hooks = LayerHooks(vllm, cache.layer_index, worker.publisher, worker.puller)
    description, sees_every_layer = cache.map.description, hooks.sees_every_layer
    handshake = RankHandshake(rank, incarnation, fields, scales, description, sees_every_layer)
    return worker, handshake, hooks


def describe_engine(
    vllm: VllmConfig,
    config: ConnectorConfig,
    groups: Groups,
    ranks: Sequence[RankHandshake],
    blocks: int,
    has_tier: bool,
) -> Engine:
    """`ranks` are in order of stage, and then of shard."""
    first = ranks[0]
    scales = scale_fields(scale for handshake in ranks for scale in handshake.scales)
    topology = topology_of([handshake.cache for handshake in ranks if not handshake.rank.tp])
    demands = [
        BlockGroup(block_size=g.block_size, max_blocks=g.max_blocks(vllm.max_in_flight_tokens))
        for g in groups
    ]
    obstacle = obstacle_to_stripes(vllm, groups, first.sees_every_layer, has_tier)
    return Engine(
        incarnation=first.incarnation,
        fingerprint=first.fingerprint | scales,
        ranks=[handshake.rank for handshake in ranks],
        block_size=groups.block_size,
        total_blocks=blocks,
        transports=offered(config.transport),
        topology=topology,
        groups=[] if groups.keeps_prefix else demands,
        features=[
            FEATURE_LOANS,
            *([] if obstacle_to_pacing(vllm) else [FEATURE_PACING]),
            *([FEATURE_TAILS] if groups.keeps_prefix else []),
        ],
        slots=vllm.scheduler_config.max_num_seqs,
        step_tokens=vllm.scheduler_config.max_num_batched_tokens,
        media_hashing=media_hashing(vllm),
        stripe_tokens=0 if obstacle else tokens_in_a_step(vllm.scheduler_config),
        stripe_obstacle=obstacle,
    )
