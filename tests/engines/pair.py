"""One prefill and one decode instance beside plain vLLM, and what every such pair must show.

Engine starts are nearly all of the cost. So all three start side by side, and a module's tests
share its pair: make it in a fixture of that scope.
"""

import contextlib
import os
from collections import Counter
from dataclasses import dataclass, field

from kvrelay.v1 import types_pb2 as types
from tests.engines.answers import ask, assert_equal, greedy, token_ids
from tests.engines.checks import check_batch, warm
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import BLOCK, TINY_CHUNK
from tests.engines.traps import cut_at

_prompts_by_test = Counter()


def fresh_prompt(tokens):
    """A prompt that no engine has cached, and the same whichever other tests have run."""
    test = os.environ.get("PYTEST_CURRENT_TEST")
    _prompts_by_test[test] += 1
    return token_ids(tokens, f"{test} {_prompts_by_test[test]}")


@dataclass
class Pair:
    fleet: Fleet
    plain: Engine
    shape: dict = field(default_factory=dict)
    """How the model differs from the tiny Llama: see `assert_pulled`."""

    def assert_equal(self, lengths=(2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 1, 1000)):
        """Prompts of these lengths, sent at once, are pulled and get plain vLLM's answers."""
        return self.check([greedy(fresh_prompt(length)) for length in lengths])

    def assert_pulls_only_the_rest(self, role="decode", cached=3 * BLOCK, length=1000):
        """The same, for a prompt whose start is in the prefix cache of the engine in `role`."""
        prompt = fresh_prompt(length)
        warm(self.fleet.having_role(role), greedy([*prompt[:cached], 5]))
        return self.check([greedy(prompt)], cached if role == "decode" else 0)[0]

    def assert_survives_cut(self, at=2 * TINY_CHUNK, kept=None, length=1000, cut=None):
        """The link breaks in the chunk that holds token `at`, and the decode engine computes all
        but the first `kept` tokens. `cut` is a context that breaks it without the KV proxy."""
        body, kept = greedy(fresh_prompt(length)), at if kept is None else kept
        with (
            self.fleet.policy(link_failure_threshold=1000),
            cut or self.fleet.kv_rule(cut_at(at, 1)),
        ):
            answer = ask(self.fleet["decode-0"].http, body)
            transfer = self.fleet.transfer(answer)

        assert_equal(answer, ask(self.plain.http, body))
        assert transfer.state == types.TRANSFER_STATE_RECOMPUTED, transfer
        assert transfer.failure.reason == types.FAILURE_REASON_LINK_FAILED, transfer
        lost = length - self.shape.get("spared", 0) - kept
        assert (transfer.tokens_pulled, transfer.tokens_recomputed) == (kept, lost), transfer
        self.fleet.assert_clean()
        self.assert_equal([length])
        return transfer

    def check(self, bodies, cached=0):
        transfers = check_batch(self.fleet, self.plain, bodies, cached, **self.shape)
        self.fleet.assert_clean()
        return transfers


@contextlib.contextmanager
def pair(
    folder,
    model,
    args,
    *,
    prefill=(),
    decode=(),
    env=None,
    prefill_env=None,
    plain=None,
    shape=None,
    **options,
):
    """Serve `model` with `args`, to which `prefill` and `decode` add their own.

    `env` is for both instances, and `prefill_env` for one. `plain` is a reference engine that
    already runs, and `options` go to `Fleet.serve`.
    """
    with contextlib.ExitStack() as stack:
        if plain is None:
            plain = Engine(folder / "plain.log", model, args)
            stack.callback(plain.close)
        fleet = stack.enter_context(contextlib.closing(Fleet(folder, env)))
        fleet.serve("prefill-0", model, [*args, *prefill], env=prefill_env, **options)
        fleet.serve("decode-0", model, [*args, *decode], **options)
        plain.wait_ready()
        fleet.wait_ready()
        yield Pair(fleet, plain, shape or {})
