"""How a stream is recorded by one engine, and replayed by another.

vLLM turns tokens into events with parsers for reasoning and tool calls, and converts those again
for `/v1/messages` and `/v1/responses`. Their state depends on every token so far, and the events do
not show the tokens. So a gateway cannot continue such a stream by itself. kvrelay's middleware in
vLLM's API server does it instead:

1. The first engine puts a *mark* in the stream for each *step*, which is the tokens that its
   parsers take at once. A mark is a server-sent comment, and comes before its step's events.
2. The gateway keeps the steps, which it does not need to understand, and removes the marks.
3. If the engine is lost, the gateway sends the same request to another, with the steps.
4. That engine feeds the steps to its parsers, which write the same events again. It then generates
   the rest, from a prompt that ends with those tokens.
5. The gateway leaves out the events that the client already has.
"""

from typing import Any, Literal, Self

import msgspec

from kvrelay_core.engine_config import take_param

MIDDLEWARE = "kvrelay_connector.middleware.KvRelayMiddleware"
"""The value for vLLM's `--middleware`."""
ALREADY_DEAD = "x-kvrelay-already-dead"
"""The middleware's header on a response, if the engine had died before the request came."""
PARAM = "kvrelay_replay"
EARLIER_OUTPUT = "kvrelay_earlier_output"
"""The parameter that tells the connector how many of a prompt's last tokens are replayed output."""
MARK = b":kvrelay "

MarkKind = Literal["step", "last", "cannot", "error"]
"""What a mark's value is: a step; the step that ends the output; what in the request rules a replay
out; or the HTTP status of an error with which a live engine is about to end the stream."""


def mark(kind: MarkKind, value: str) -> bytes:
    return MARK + f"{kind} {value}\n\n".encode()


class Replay(msgspec.Struct, frozen=True, omit_defaults=True):
    """Asks an engine to mark its stream. The gateway sends it in `kv_transfer_params`."""

    steps: str = ""
    """The steps to replay first, with spaces between them."""
    only_if_parsed: bool = False
    """Whether the gateway can continue the stream itself, unless the engine parses reasoning."""

    def to_params(self) -> dict[str, Any]:
        return {PARAM: msgspec.to_builtins(self)}

    @classmethod
    def from_params(cls, params: object) -> Self | None:
        return take_param(params, PARAM, cls)
