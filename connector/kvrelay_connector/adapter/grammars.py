"""Brings a replayed request's grammar to where its stream broke."""

import copy
import functools
import logging
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

from kvrelay_core.replay import EARLIER_OUTPUT

logger = logging.getLogger("vllm.kvrelay")


class Grammars:
    """vLLM takes replayed output for a part of the prompt, and so would begin its grammar anew."""

    def __init__(self, config: VllmConfig) -> None:
        self._config = config

    def catch_up(self, request: Request) -> None:
        """Call this when the request is about to be scheduled, since its grammar is then ready."""
        params: dict[str, Any] = request.kv_transfer_params or {}
        if not (request.use_structured_output and (count := params.pop(EARLIER_OUTPUT, 0))):
            return
        # This copy shares the grammar. Its prompt shows whether reasoning had ended at the start.
        original, tokens = copy.copy(request), list(request.all_token_ids)
        original.prompt_token_ids = tokens[:-count]
        if not self._manager.accept_tokens(original, tokens[-count:]):
            logger.error(
                "The grammar of request %s rejects its replayed output", request.request_id
            )

    @functools.cached_property
    def _manager(self) -> StructuredOutputManager:
        """A connector cannot reach the engine's own. This one only finds where reasoning ends."""
        return StructuredOutputManager(self._config)
