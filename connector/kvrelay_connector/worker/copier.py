"""Carries out the scheduler's copies of a loaded prompt, which `adapter/samples.py` explains."""

import logging

from kvrelay_connector.memory.copies import copy_blocks
from kvrelay_connector.memory.tensors import KvCache
from kvrelay_connector.state.messages import Copied, Copy

logger = logging.getLogger("vllm.kvrelay")


class Copier:
    """Copies on the engine's thread, ahead of the forward pass of the step that asks for it."""

    def __init__(self, cache: KvCache) -> None:
        self._cache = cache
        self._results: list[Copied] = []
        self._failed_transfers: set[str] = set()
        """The transfers of which a copy has failed. That copy may have been the one that saves the
        recurrent states, so no later one can be trusted."""

    def apply(self, copy: Copy) -> None:
        try:
            copy_blocks(self._cache, copy.originals, copy.copies)
        except Exception:
            logger.exception("Transfer %s: its KV could not be copied", copy.transfer_id)
            self._failed_transfers.add(copy.transfer_id)
        if copy.request_id is not None:
            failed = copy.copies if copy.transfer_id in self._failed_transfers else ()
            missing = [block_id for run in failed for block_id in run.block_ids]
            self._results.append(Copied(copy.request_id, missing))

    def take_results(self) -> list[Copied]:
        results, self._results = self._results, []
        return results
