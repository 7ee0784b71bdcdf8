"""A rolling upgrade: sidecars and engines of the last release, beside today's."""

import contextlib
import copy

import pytest

from tests.engines.answers import ask
from tests.engines.conversations import Conversation, chain_of
from tests.engines.fleet import Engine, Fleet
from tests.engines.models import BLOCK, TORCH_ROPE, tiny_args, tiny_model
from tests.engines.pair import Pair
from tests.released import released_env

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

NAMES = {"prefill-old", "prefill-new", "decode-old", "decode-new"}


@pytest.fixture(scope="module", params=["llama", "window", "recurrent"])
def cluster(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    released = released_env(folder / "code")
    model, args = tiny_model(request.param), [*tiny_args(), *TORCH_ROPE]
    with (
        contextlib.closing(Engine(folder / "plain.log", model, args)) as plain,
        contextlib.closing(Fleet(folder)) as fleet,
    ):
        for name in NAMES:
            fleet.serve(name, model, args, env=released if name.endswith("old") else None)
        fleet.wait_ready()
        plain.wait_ready()
        # Only the released sidecar asks for this role, and each engine inherits its sidecar's code.
        for name, instance in fleet.instances.items():
            server = instance.engine_processes[0]
            assert ("kv_both" in " ".join(server.cmdline())) == name.endswith("old")
        yield fleet, plain, {} if request.param == "llama" else {"spared": 1}


@pytest.mark.parametrize(
    ("prefill", "decode"), [("prefill-old", "decode-new"), ("prefill-new", "decode-old")]
)
def test_each_pulls_from_the_other(cluster, prefill, decode):
    fleet, plain, shape = cluster
    view = copy.copy(fleet)
    view.instances, view._lives = {"prefill-0": fleet[prefill], "decode-0": fleet[decode]}, {}
    with fleet.drained(*NAMES - {prefill, decode}):
        view.wait_ready()
        pair = Pair(view, plain, shape)
        # Requests enter through both sidecars.
        transfers = [*pair.assert_equal(), pair.assert_pulls_only_the_rest("prefill")]
        transfers.append(pair.assert_survives_cut(kept=0 if shape else None))
    assert {(t.prefill, t.decode) for t in transfers} == {(prefill, decode)}


@pytest.mark.parametrize("gateway", ["old", "new"])
@pytest.mark.parametrize("holder", ["old", "new"])
def test_only_todays_gateways_and_engines_take_part_in_a_loan(cluster, gateway, holder):
    fleet, plain, _ = cluster
    chat, client = Conversation(fleet, plain, "ids"), fleet[f"prefill-{gateway}"].http
    for words, ready in [(1000, f"decode-{holder}"), (20, "prefill-new")]:
        with fleet.drained(*NAMES - {ready}):
            answer = ask(client, body := chat.say(words))
        chat.hear(body, answer)
    lent = [(t.prefill, t.tokens_pulled) for t in chain_of(fleet, answer)]
    assert lent == [("decode-new", 7 * BLOCK)] * (gateway == holder == "new")
