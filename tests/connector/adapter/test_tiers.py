"""kvrelay beside vLLM's own OffloadingConnector, on vLLM's own scheduler.

The toy model checks every block and state that it resumes from, wherever it came from.
"""

import functools
import json
import sys
from unittest import mock

import pytest

from kvrelay.v1 import connector_pb2 as pb
from kvrelay_core.engine_config import ConnectorConfig, PrefixKeys, Ticket
from kvrelay_core.errors import SetupError
from kvrelay_core.timing import duration, seconds
from kvrelay_sidecar.engine.command import plan_launch
from tests.connector.chains import Chain
from tests.connector.families import BLOCK
from tests.connector.transfers import Transfer, finish, fresh, host_tier, warm

pytestmark = [pytest.mark.slow, pytest.mark.every_release]

HISTORY = 5 * BLOCK
FAMILIES = ["full", "window", "recurrent"]
KEYS = PrefixKeys([1, 2], [2 * BLOCK, HISTORY], HISTORY + 1)


@pytest.fixture
def tiered(engine):
    return functools.partial(engine, siblings=host_tier())


def run_dry(engine):
    while not engine.idle:
        engine.step()
    engine.settle()


def offload(engine, history, keys=None):
    """Leave a history in the engine's host tier, and not in its pool."""
    name = f"history {len(engine.computed)}"
    finish(engine, engine.add(name, [*history, 5], params=keys and keys.to_params()))
    run_dry(engine)
    assert engine.pool.reset_prefix_cache()
    engine.link.cached_keys.spot_check()
    return history


def offloader(engine):
    return engine.scheduler.connector._connectors[1]


def held(engine):
    """Each key that the engine holds, with its medium."""
    update = engine.link.cached_keys.take_update(complete=True)
    lower = {key: tier.medium for tier in update.only_in for key in tier.keys}
    return dict.fromkeys(update.stored, "pool") | lower


@pytest.mark.parametrize("family", FAMILIES)
def test_an_engine_reports_its_tier_and_loads_from_it(tiered, family):
    d = tiered(family)
    history = offload(d, fresh(HISTORY), KEYS)
    assert held(d)[2] == pb.MEDIUM_HOST

    d.link.reports.clear()
    keys = PrefixKeys(KEYS.keys, KEYS.end_tokens, HISTORY + 9)
    finish(d, d.add("turn", history + fresh(9), 2, keys.to_params()))
    [counted] = d.link.reported("leg_counted")
    assert d.computed["turn"] == counted.tokens.computed == 9
    assert (counted.tokens.found, counted.tokens.loaded) == (0, HISTORY)
    assert counted.load_medium == pb.MEDIUM_HOST and seconds(counted.load_time) > 0
    assert held(d)[2] == "pool"


def test_keys_go_when_the_tier_evicts_or_is_reset(start):
    d = start(siblings=host_tier(size=8 * 4096))
    offload(d, fresh(HISTORY), KEYS)
    assert held(d) == {1: pb.MEDIUM_HOST, 2: pb.MEDIUM_HOST}
    for _ in range(2):
        offload(d, fresh(HISTORY))
    assert list(d.link.cached_keys.take_update().evicted) in ([1, 2], [2, 1])

    offload(d, fresh(HISTORY), KEYS)
    assert d.scheduler.reset_connector_cache()
    assert held(d) == {}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sink_whose_tier_has_nearly_all_pulls_nothing(engine, tiered, family):
    p, d = engine(family), tiered(family)
    transfer = Transfer(p, d, offload(d, fresh(HISTORY)) + fresh(9))
    assert (transfer.account, transfer.finished.tokens_loaded) == ((0, 0, 0), HISTORY)
    assert not transfer.finished.HasField("failure")
    assert (transfer.computed_on_decode, transfer.bytes_pulled) == (9, 0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_source_loads_from_its_tier_and_a_transfer_that_brings_more_wins(tiered, family):
    p, d = tiered(family), tiered(family)
    history = offload(d, offload(p, fresh(HISTORY)))
    transfer = Transfer(p, d, history + fresh(2 * BLOCK + 3))
    pulled = HISTORY + 2 * BLOCK + 3 - (family != "full")
    assert (transfer.account, transfer.finished.tokens_loaded) == ((0, pulled, 0), 0)
    assert transfer.computed == 2 * BLOCK + 3 + (family == "full")


def test_what_a_sink_has_pulled_reaches_its_tier(engine, tiered):
    p, d = engine(), tiered()
    Transfer(p, d, [*(history := fresh(HISTORY)), 5], keys=KEYS)
    assert d.pool.reset_prefix_cache()
    finish(d, d.add("turn", history + fresh(9)))
    assert d.computed["turn"] == 9


@pytest.mark.parametrize("family", FAMILIES)
def test_a_lender_loads_from_its_tier_and_computes_one_token(engine, tiered, family):
    d, p, other = tiered(family), engine(family), engine(family)
    for engines in ((other,), (p, other), (p, d)):
        chain = Chain(d, *engines, prompt=offload(d, fresh(HISTORY)) + fresh(3 * BLOCK))
        assert (chain.lent, chain.computed[0]) == (HISTORY, 1)
        assert chain.computed[1] == 3 * BLOCK - (family != "full") * (len(engines) - 1)
    # As the sink, it has found in its pool what it had loaded as the lender.
    assert chain.finished[chain.transfer_id].tokens_cached == HISTORY


@pytest.mark.parametrize("family", FAMILIES)
def test_a_lender_with_a_tier_still_lends_from_its_pool_or_misses(engine, tiered, family):
    d, other = tiered(family), engine(family)
    warm(d, history := fresh(HISTORY))
    chain = Chain(d, other, prompt=history + fresh(3 * BLOCK))
    assert (chain.lent, chain.computed) == (HISTORY, [1, 3 * BLOCK])
    missed = Chain(d, other, prompt=fresh(HISTORY))
    assert missed.missed and missed.computed == [1, HISTORY]


@pytest.mark.parametrize("family", ["full", "recurrent"])
def test_a_lender_whose_tier_loses_the_prefix_meanwhile_does_not_compute_it(start, family):
    d = start(family, siblings=host_tier())
    prompt = offload(d, fresh(HISTORY)) + fresh(9)
    leg = d.add("loan", prompt, params=Ticket("prefill", "t", "l", "secret", True).to_params())
    d.step()
    assert leg.num_prompt_tokens == HISTORY + 1
    assert d.scheduler.reset_connector_cache()
    finish(d, leg)
    assert d.computed["loan"] == 1
    assert d.link.reported("lease_ended") and not d.link.reported("chunk_announced")


def test_a_borrower_takes_the_longer_of_its_loan_and_its_tier(engine, tiered):
    lender, d = engine(), tiered()
    for lent, in_tier, pulled, loaded in ((5, 2, 5, 0), (2, 5, 0, 5)):
        history = fresh(HISTORY)
        warm(lender, history[: lent * BLOCK])
        offload(d, history[: in_tier * BLOCK])
        chain = Chain(lender, d, prompt=history + fresh(3 * BLOCK))
        finished = chain.finished[chain.loan_id]
        assert (finished.tokens_pulled, finished.tokens_loaded) == (pulled * BLOCK, loaded * BLOCK)
        assert not finished.HasField("failure") and chain.computed[1] == 3 * BLOCK
    missed = Chain(lender, d, prompt=offload(d, fresh(HISTORY)) + fresh(3 * BLOCK))
    assert missed.missed and missed.computed == [1, 3 * BLOCK]


@pytest.mark.parametrize("family", ["full", "recurrent"])
def test_a_pull_never_overtakes_the_copy_of_a_freed_block_to_the_tier(start, family):
    pool = 9 if family == "full" else 12
    p, d = start(family), start(family, siblings=host_tier(), pool=pool, max_len=8 * BLOCK)
    d.device.slow = True
    warm(d, history := fresh(HISTORY))

    # The pull takes the history's blocks, whose copies stay unmade until a forward pass follows it.
    with mock.patch.object(d.device, "before_forward", lambda: setattr(d.device, "slow", False)):
        assert Transfer(p, d, fresh(7 * BLOCK + 3)).bytes_pulled

    assert d.pool.reset_prefix_cache()
    finish(d, d.add("turn", history + fresh(9)))
    assert d.computed["turn"] == 9


def test_all_samples_of_a_request_share_one_load_from_the_tier(tiered):
    d = tiered()
    prompt, ticket = offload(d, fresh(HISTORY)) + fresh(9), Ticket("decode", "t")
    for number in range(3):
        d.add(f"{number}_r", prompt, 2, ticket.to_params())
    d.link.reports.clear()
    run_dry(d)
    assert [d.computed[f"{number}_r"] for number in range(3)] == [9] * 3
    assert sorted(leg.tokens.loaded for leg in d.link.reported("leg_counted")) == [0, 0, HISTORY]
    assert [load.tokens_loaded for load in d.link.reported("load_finished")] == [HISTORY]


def test_a_load_that_waits_for_its_source_asks_the_tier_once(start):
    d = start(siblings=host_tier())
    d.add("leg", HISTORY, params=Ticket("decode", "t").to_params())
    lookup = offloader(d).get_num_new_matched_tokens
    with mock.patch.object(offloader(d), "get_num_new_matched_tokens", wraps=lookup) as asked:
        for _ in range(5):
            d.step()
    assert (asked.call_count, d.computed["leg"]) == (1, 0)


def test_events_are_turned_on_for_disks_and_for_every_block_of_a_chunk(start):
    from kvrelay_connector.adapter.offloading import with_events

    def settings(config):
        children = config.kv_transfer_config.kv_connector_extra_config["connectors"]
        return children[1]["kv_connector_extra_config"]

    config = start(siblings=host_tier()).config
    settings(config).update(blocks_per_chunk=2, secondary_tiers=[{"type": "fs"}])
    theirs = settings(with_events(config))
    assert theirs["self_describing_kv_events"] and theirs["secondary_tiers"][0]["enable_kv_events"]
    assert settings(config)["secondary_tiers"] == [{"type": "fs"}]


def test_a_synchronous_load_is_declined(start):
    d = start(siblings=host_tier())
    history = offload(d, fresh(HISTORY))
    lookup = offloader(d).get_num_new_matched_tokens
    with mock.patch.object(
        offloader(d), "get_num_new_matched_tokens", lambda *asked: (lookup(*asked)[0], False)
    ):
        finish(d, d.add("turn", history + fresh(9)))
    assert d.computed["turn"] == HISTORY + 9


def test_a_sibling_with_one_cache_group_at_most_still_lets_requests_end(start):
    d = start(siblings=host_tier())
    d.scheduler.connector._all_support_hma = False
    d.add("leg", HISTORY, params=Ticket("decode", "t").to_params())
    d.step()
    d.scheduler.finish_requests("leg", type(d.scheduler.requests["leg"].status).FINISHED_ABORTED)
    assert len(d.link.reported("load_finished")) == 1


@pytest.mark.parametrize("family", ["full", "recurrent"])
def test_a_conversation_that_only_the_tier_has_is_handed_over(start, family):
    d = start(family, siblings=host_tier())
    history = offload(d, fresh(HISTORY), KEYS)
    d.link.command(pb.Command(next_conversation=pb.NextConversation(max_age=duration(600))))
    [conversation] = d.link.reported("conversation")
    assert conversation.token_ids[:HISTORY] == history and conversation.cached_ends == [HISTORY]


def test_frees_are_deferred_and_no_role_or_event_is_forced_on_the_engine(start):
    d = start(asynchronous=True, siblings=host_tier())
    assert d.scheduler.defer_block_free
    assert not d.config.kv_transfer_config.is_kv_consumer
    with mock.patch.object(d.scheduler.kv_event_publisher, "publish") as publish:
        offload(d, fresh(HISTORY), KEYS)
    assert held(d) and not publish.called


def test_a_prefill_engine_with_pipeline_stages_has_a_tier_too(start):
    p, d = start(stages=2, siblings=host_tier()), start()
    transfer = Transfer(p, d, offload(p, fresh(HISTORY)) + fresh(9))
    assert (transfer.account, transfer.computed) == ((0, HISTORY + 9, 0), 10)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda children: children.reverse(), "first .* must be KvRelayConnector"),
        (lambda children: children[1].update(kv_connector="NixlConnector"), "with NixlConnector"),
    ],
)
def test_an_attached_engines_own_list_is_checked(engine_env, edit, named):
    from kvrelay_connector.connector import MultiConnector

    extra = json.loads(ConnectorConfig().kv_transfer_config(host_tier()))[
        "kv_connector_extra_config"
    ]
    assert not MultiConnector.requires_piecewise_for_cudagraph(extra)
    edit(extra["connectors"])
    with pytest.raises(SetupError, match=named):
        MultiConnector.requires_piecewise_for_cudagraph(extra)


def test_vllms_own_parser_reads_the_sidecars_command_as_meant(engine_env, tmp_path):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    (file := tmp_path / "vllm.yaml").write_text("kv-offloading-size: 8\n")
    server = [sys.executable, "-m", "vllm.entrypoints.launchers.api_server.entry"]
    dotted = "--kv-transfer-config.kv_connector_extra_config.block_size=1K"
    launch = plan_launch([*server, "--config", str(file), dotted], "engine.sock", ConnectorConfig())
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    for option in ("--uds", "--middleware", "--disable-access-log-for-endpoints"):
        parser.add_argument(option)
    parsed = parser.parse_args(launch.argv[len(server) :])
    assert parsed.kv_offloading_size is None
    _, sibling = parsed.kv_transfer_config.kv_connector_extra_config["connectors"]
    assert sibling["kv_connector_extra_config"] == {"block_size": 1024, "cpu_bytes_to_use": 8 << 30}
