"""Where a request's transfer ends, and how much of the prompt its source computes.

A sink always computes the prompt's last token, to sample from it. It is left more in these cases:

    the model has               transfer ends at   because
    windows or states           N - 1              they cannot take the last token a second time
    MTP that reads k > 1 ahead  N - k              the KV after that comes from guessed tokens
    windows finer than a block  a block's end      only there can a later turn resume from them
"""

import math

from vllm.config import VllmConfig
from vllm.v1.request import Request

from kvrelay_connector.adapter.requests import has_only_token_ids, is_plain_text
from kvrelay_connector.layout.groups import Groups
from kvrelay_core.engine_config import Ticket


class Endings:
    def __init__(self, config: VllmConfig, groups: Groups, hash_block_size: int) -> None:
        self.lookahead = lookahead = config.num_prefill_lookahead_tokens
        """A draft's KV for one token depends on this many tokens that follow it."""
        media = config.model_config.multimodal_config
        self.may_drop_media = not (media and media.mm_processor_cache_type == "shm")
        """Whether a cut may leave media out. In shared memory, it is freed only once it is read."""
        self._groups = groups
        self._hash_block_size = hash_block_size
        self._vocabulary = config.model_config.get_vocab_size()
        guessed = lookahead if lookahead > 1 else 0
        self.spared = max(guessed, int(not groups.can_rewind))
        """How many of a prompt's last tokens are no part of its transfer."""
        self._overrun = 0 if any(group.is_state for group in groups) else guessed
        """How far a source computes past its transfer's end, so that its draft reads real tokens.
        A state is of use only if the source stops exactly there."""

    def end_token(self, request: Request) -> int | None:
        """Where a transfer of the whole prompt ends, or None if there can be none."""
        if not has_only_token_ids(request):
            return None
        end, sampling = request.num_prompt_tokens - self.spared, request.sampling_params
        if not self.spared:
            return end
        if sampling is None or sampling.prompt_logprobs is not None:
            return None
        ends = [end - end % self._groups.block_size] if self._groups.has_fine_windows else []
        places = [feature.mm_position for feature in request.mm_features]
        earliest = max((place.offset + place.length for place in places), default=1)
        return next((end for end in (*ends, end) if end >= earliest), None)

    def head(self, request: Request, ticket: Ticket) -> int:
        """Where a transfer ends if its source leaves a tail to its sink, or else 0.

        The end fills whole blocks on both engines, and is as near to the planned one as it can be.
        """
        may_cut = ticket.leg == "prefill" and not ticket.load_id and self._groups.keeps_prefix
        if not (may_cut and ticket.tail_tokens > 0 and is_plain_text(request)):
            return 0
        step = math.lcm(self._groups.block_size, ticket.alignment or 1)
        length = request.num_prompt_tokens
        end = max(round((length - ticket.tail_tokens) / step), 1) * step
        return end if end < length - max(self.spared, 1) else 0

    def stripe(self, request: Request, ticket: Ticket) -> range:
        """The positions of a ticket's stripe, or none if the prompt cannot be cut into stripes."""
        if not (ticket.stripe and ticket.alignment > 0 and is_plain_text(request)):
            return range(0)
        return ticket.stripe.span(request.num_prompt_tokens, ticket.alignment)

    def stop_source(self, request: Request, end_token: int) -> None:
        """Have a source's leg compute no more than a transfer up to `end_token` needs."""
        assert request.prompt_token_ids is not None
        if (tokens := end_token + self._overrun) >= request.num_prompt_tokens:
            return
        following, sampling = request.prompt_token_ids[tokens], request.sampling_params
        can_force = following < self._vocabulary and not request.use_structured_output
        if self.lookahead and sampling and can_force:
            # The draft's KV for the leg's last token depends on the token that the leg samples.
            sampling.allowed_token_ids = [following]
        self.cut(request, tokens, known_after=int(can_force))

    def cut(self, request: Request, tokens: int, known_after: int = 0) -> None:
        """Shorten a leg to the first `tokens` of its prompt, before it is scheduled. Its draft will
        still read the right tokens for `known_after` more.

        vLLM has no hook for this. Its own connectors edit the request in the same way.
        """
        assert request.prompt_token_ids is not None
        del request.prompt_token_ids[tokens:], request._all_token_ids[tokens:]
        # A block's hash vouches for the draft's KV in it too, so none may cover a guessed token.
        hashed = max(min(tokens + known_after - self.lookahead, tokens), 0)
        del request.block_hashes[hashed // self._hash_block_size :]
        request.mm_features = [it for it in request.mm_features if it.mm_position.offset < tokens]
        request.num_prompt_tokens = tokens
        request.max_tokens = 1  # A second step would advance the state while it is being read.
