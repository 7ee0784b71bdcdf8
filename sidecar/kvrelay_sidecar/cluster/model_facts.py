"""What the instances' model cards say of each model, taken together."""

from collections.abc import Iterable

import msgspec

from kvrelay.v1.cluster_pb2 import Peer


class _Card(msgspec.Struct):
    max_model_len: int | None = None
    parent: str | None = None
    """Only an adapter has one."""


class ModelFacts(msgspec.Struct):
    """One model or adapter, over all instances that serve it. The defaults mean that none does."""

    contexts: dict[str, int] = {}
    """By instance, its max_model_len, if it has said."""
    shortest_context: int = 0
    longest_context: int = 0
    data_parallel: bool = False
    """Whether any of the instances is one rank among several of its engine."""
    cache_name: str = ""
    """The name that goes into prefix keys. A model's aliases share one, and adapters do not."""
    media_hashings: set[str] = set()
    """The `Engine.media_hashing` of each engine that is running."""


def facts_by_model(peers: Iterable[Peer]) -> dict[str, ModelFacts]:
    by_model: dict[str, ModelFacts] = {}
    for peer in peers:
        limit = max_model_len(peer) or 0
        for served in peer.models:
            facts = by_model.setdefault(served.name, ModelFacts())
            facts.data_parallel |= peer.HasField("dp_rank")
            if peer.incarnation:
                facts.media_hashings.add(peer.media_hashing)
            is_adapter = msgspec.json.decode(served.card_json, type=_Card).parent
            name = served.name + served.revision if is_adapter else peer.models[0].name
            # Every gateway must choose the same name, in whatever order it has the instances.
            facts.cache_name = min(facts.cache_name or name, name)
            if limit:
                facts.contexts[peer.id] = limit
                facts.shortest_context = min(facts.shortest_context or limit, limit)
                facts.longest_context = max(facts.longest_context, limit)
    return by_model


def max_model_len(peer: Peer) -> int | None:
    """An engine's context length, which only its base model's card gives, not an adapter's."""
    if not peer.models:
        return None
    return msgspec.json.decode(peer.models[0].card_json, type=_Card).max_model_len
