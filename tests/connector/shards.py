"""Engines' caches as real tensors, filled by plain indexing from one imagined prompt's KV."""

import itertools
import random
from dataclasses import dataclass

import torch

from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout.groups import Group, Groups
from kvrelay_connector.layout.read_plan import topology_of
from kvrelay_connector.memory.tensors import LayerSpec, map_caches

CONTENT, WINDOW = 2, 7
SECTIONS = [(24, 0), (4, 2), (3, 1), (48, 0)]
"""A state's sections, as their items over all ranks and their most shares."""
MAX_TOKENS = 48
RETENTION = {"f": types.RETENTION_FULL, "w": types.RETENTION_WINDOW, "s": types.RETENTION_STATE}


@dataclass(frozen=True)
class Model:
    layers: str = "fff"
    """A letter for each: full attention, window or state."""
    heads: int = 2
    packing: int = types.PACKING_TOKEN

    @property
    def kinds(self):
        return sorted(set(self.layers))

    def kv(self, layer):
        """`[head, token, content]`, with no value twice in the model."""
        size = self.heads * 2 * MAX_TOKENS * CONTENT
        values = torch.arange(layer * size + 1, (layer + 1) * size + 1, dtype=torch.int32)
        return values.view(self.heads, -1, CONTENT)

    def state(self, layer, tp, tp_rank):
        """One rank's share of each section, with no value twice in the model's."""
        sizes = [size for size, _ in SECTIONS]
        values = -torch.arange(1, sum(sizes) + 1, dtype=torch.int32) - 100 * layer
        counts = [min(tp, most or tp) for _, most in SECTIONS]
        sections = zip(values.split(sizes), counts, strict=True)
        return torch.cat([whole.chunk(n)[tp_rank * n // tp] for whole, n in sections])


@dataclass(frozen=True)
class Shape:
    tp: int = 1
    cuts: tuple = ()
    """The layers at which pipeline stages after the first begin."""
    layout: str = "LBHN"
    block_size: int = 4
    kernel_blocks: int = 1
    state_block_size: int = 0
    """If it is not `block_size`, as without prefix caching."""

    def block_size_of(self, kind):
        return (kind == "s" and self.state_block_size) or self.block_size


class Shard:
    """One rank. As in vLLM, the attention groups overlay each other in one allocation."""

    def __init__(self, engine, stage, layers, tp_rank):
        model, shape = self.model, self.shape = engine.model, engine.shape
        self.place = stage, tp_rank
        replicated = torch.arange(model.heads).repeat_interleave(max(1, shape.tp // model.heads))
        self.heads = replicated.chunk(shape.tp)[tp_rank]
        sizes = {
            "L": len(layers),
            "B": engine.blocks * shape.kernel_blocks,
            "H": len(self.heads),
            "N": shape.block_size // shape.kernel_blocks,
        }
        pages = torch.zeros(*(sizes[axis] for axis in shape.layout), CONTENT, dtype=torch.int32)
        pages = pages.permute(*map(shape.layout.index, "LBHN"), 4)
        state = len(model.state(0, shape.tp, tp_rank)) if "s" in model.layers else 0
        padded = torch.zeros(len(layers), engine.blocks, 1, 1, state + 3, dtype=torch.int32)
        sections = [types.Section(size=4 * size, max_shares=most) for size, most in SECTIONS]

        self.tensors, specs = {}, {}
        for layer in layers:
            kind = model.layers[layer]
            slot = model.layers[layers.start : layer].count(kind)
            self.tensors[layer] = padded[slot, ..., :state] if kind == "s" else pages[slot]
            specs[f"layers.{layer}"] = LayerSpec(
                model.kinds.index(kind),
                shape.block_size_of(kind),
                *((shape.tp, types.PACKING_RANK) if kind == "s" else (model.heads, model.packing)),
                RETENTION[kind],
                sections=sections if kind == "s" else (),
            )
        named = {f"layers.{layer}": tensor for layer, tensor in self.tensors.items()}
        self.cache = map_caches(named, specs, engine.blocks, shape.tp)
        self.memory = [allocation.numpy().data for allocation in self.cache.allocations]

    def write(self, runs, start=0, end=2 * MAX_TOKENS, layers=None):
        """Store these tokens, as far as `runs` have blocks for them."""
        size, kernel_blocks = self.shape.block_size, self.shape.kernel_blocks
        for (layer, tensor), run in itertools.product(self.tensors.items(), runs):
            kind = self.model.layers[layer]
            if self.model.kinds[run.group] != kind or (layers is not None and layer not in layers):
                continue
            if kind == "s":
                tensor[run.block_ids[0]] = self.model.state(layer, self.shape.tp, self.place[1])
                continue
            first = run.first_index * size
            tokens = torch.arange(first, first + len(run.block_ids) * size)
            slots = (torch.tensor(run.block_ids)[:, None] * size + torch.arange(size)).flatten()
            wanted = (start <= tokens) & (tokens < end)
            rows, slots = size // kernel_blocks, slots[wanted]
            kv = self.model.kv(layer)[self.heads][:, tokens[wanted]]
            tensor[slots // rows, :, slots % rows] = kv.transpose(0, 1)

    def contents(self):
        return [bytes(memory) for memory in self.memory]


class Engine:
    """Every rank of an engine, and the blocks that it has given to a prompt of `tokens`."""

    def __init__(self, model, shape, tokens, seed=0):
        self.model, self.shape, self.tokens = model, shape, tokens
        size = shape.block_size
        self.groups = Groups(
            Group(shape.block_size_of(k), RETENTION[k], WINDOW * (k == "w")) for k in model.kinds
        )
        length = -(-tokens // size)
        self.blocks = length * len(model.kinds) + 2
        # Some neighbours and some gaps, so that ranges both join and part.
        pairs = [range(self.blocks)[first : first + 2] for first in range(0, self.blocks, 2)]
        random.Random(seed).shuffle(pairs)
        free = itertools.chain(*pairs)
        self.tables = [list(itertools.islice(free, length)) for _ in model.kinds]

        stages = itertools.starmap(range, itertools.pairwise([0, *shape.cuts, len(model.layers)]))
        self.shards = {
            (stage, tp_rank): Shard(self, stage, layers, tp_rank)
            for stage, layers in enumerate(stages)
            for tp_rank in range(shape.tp)
        }
        firsts = [shard for (_, tp_rank), shard in self.shards.items() if not tp_rank]
        self.topology = topology_of([shard.cache.map.description for shard in firsts])

    def runs(self, start=0, end=None):
        return self.groups.runs(self.tables, start, end or self.tokens, self.tokens)

    def chunk(self, start=0, end=None):
        end = end or self.tokens
        return types.Chunk(start_token=start, end_token=end, blocks=self.runs(start, end))

    def write(self, start=0, end=2 * MAX_TOKENS):
        for shard in self.shards.values():
            shard.write(self.runs(start), start, end)
        return self

    def contents(self):
        return [shard.contents() for shard in self.shards.values()]
