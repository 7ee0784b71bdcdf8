"""What vLLM's `OffloadingConnector` needs in order to run beside kvrelay's connector.

It copies a block to host memory some time after the block has been freed, and relies on finishing
that copy before anything writes to the block again. A pull could break that in two ways, and the
tier would then keep one prompt's KV under another prompt's hash:

1. It does not learn of every block that kvrelay is about to write: of none on vLLM 0.32, and later
   not of the spare blocks for recurrent states. `announce_writes` tells it.
2. From 0.36 it makes only the engine's own stream wait for the copy, and a pull writes from other
   threads and streams. `await_copies` makes the worker wait before it begins a pull.
"""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

from vllm.config import KVEventsConfig, VllmConfig

from kvrelay_connector.adapter.untested import missing_names
from kvrelay_connector.adapter.vllm_surface import OFFLOADING
from kvrelay_connector.adapter.vllm_versions import blocks_to_be_written, refuse_if_lacking
from kvrelay_connector.state.messages import Begin, Copy, Instruction
from kvrelay_core.siblings import EXTRA, secondary_tiers

_NAME = "OffloadingConnector"


def with_events(config: VllmConfig) -> VllmConfig:
    """A copy of the config for a `MultiConnector`'s children, under which they emit KV events.

    The engine keeps the original, so its block pool emits none and nothing new is published.
    """
    config, transfer = copy.copy(config), copy.deepcopy(config.kv_transfer_config)
    assert transfer is not None
    config.kv_transfer_config = transfer
    if not publishes_events(config):
        config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")
    for child in transfer.kv_connector_extra_config["connectors"]:
        if child["kv_connector"] == _NAME:
            extra = child.setdefault(EXTRA, {})
            if extra.keys() & {"block_size", "blocks_per_chunk"}:
                # Otherwise an event names only the last of the blocks that are stored together.
                extra.setdefault("self_describing_kv_events", True)
            for tier in secondary_tiers(extra):
                if tier.get("type") in ("fs", "obj"):
                    tier.setdefault("enable_kv_events", True)
    return config


def publishes_events(config: VllmConfig) -> bool:
    return config.kv_events_config is not None and config.kv_events_config.enable_kv_cache_events


class Offloaders:
    """The `OffloadingConnector`s among a `MultiConnector`'s children, if there are any."""

    def __init__(self, children: Sequence[Any]) -> None:
        self._by_index = {
            index: child
            for index, child in enumerate(children)
            if any(base.__name__ == _NAME for base in type(child).__mro__)
        }
        if self._by_index:
            refuse_if_lacking(missing_names(OFFLOADING))

    def announce_writes(self, instructions: Sequence[Instruction]) -> None:
        """In the scheduler, before they plan the step that carries these instructions."""
        for child in self._by_index.values():
            blocks_to_be_written(child.connector_scheduler).update(_written(instructions))

    def await_copies(self, instructions: Sequence[Instruction], metadata: Sequence[Any]) -> None:
        """In a worker, once they have submitted the copies that the step must not overtake."""
        for index, child in self._by_index.items():
            if (jobs := metadata[index].jobs_to_flush) and any(_written(instructions)):
                child.connector_worker.worker.wait(jobs)


def _written(instructions: Sequence[Instruction]) -> Iterator[int]:
    for instruction in instructions:
        match instruction:
            case Begin(blocks=runs, checkpoint=checkpoint):
                runs = [*runs, *(checkpoint.blocks if checkpoint else ())]
            case Copy(copies=runs):
                pass
            case _:
                continue
        yield from (block_id for run in runs for block_id in run.block_ids)
