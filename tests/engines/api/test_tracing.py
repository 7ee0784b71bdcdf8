import secrets

import pytest

from tests.engines.api.cases import COMPLETIONS, request
from tests.engines.api.conftest import SECRETS
from tests.engines.checks import assert_pulled
from tests.engines.processes import eventually, family, is_alive
from tests.engines.tokenizer import WORDS

pytestmark = pytest.mark.engine

CLIENT_SPAN = "00f067aa0ba902b7"
PRIVATE = "marzipan"


def traced_request(fleet, collector):
    trace_id, words = secrets.token_hex(16), " ".join(WORDS * 300)
    response = fleet["prefill-0"].http.post(
        COMPLETIONS,
        json=request(COMPLETIONS, prompt=f"{trace_id[:6]} {PRIVATE} {words}"),
        headers={"traceparent": f"00-{trace_id}-{CLIENT_SPAN}-01"},
    )
    transfer = fleet.transfer(response)
    assert_pulled(transfer, response.json()["usage"]["prompt_tokens"])
    assert transfer.trace_id == trace_id

    def whole():
        trace = collector.trace(trace_id)
        names = [received.span.name for received in trace]
        ours = ["request", "pair", "leg.prefill", "leg.decode", "transfer", "prefill", "pull"]
        assert {f"kvrelay.{name}" for name in ours} <= set(names)
        assert names.count("llm_request") == 2
        return trace

    return eventually(whole)


def named(trace, name):
    return [received for received in trace if received.span.name == name]


def test_one_connected_trace_shows_pulls_overlapping_the_prefill(fleet, collector):
    trace = traced_request(fleet, collector)

    by_id = {received.span.span_id: received for received in trace}
    [root] = [r.span for r in trace if r.span.parent_span_id not in by_id]
    assert (root.name, root.parent_span_id.hex()) == ("kvrelay.request", CLIENT_SPAN)
    legs = {by_id[r.span.parent_span_id].instance for r in named(trace, "llm_request")}
    assert legs == {"prefill-0", "decode-0"}

    computes = [received.span for received in named(trace, "kvrelay.prefill")]
    pulls = [received.span for received in named(trace, "kvrelay.pull")]
    assert len(pulls) == len(computes) >= 10
    prefill_ends = max(span.end_time_unix_nano for span in computes)
    assert min(span.end_time_unix_nano for span in pulls) < prefill_ends
    assert not named(trace, "kvrelay.layer")


def test_layer_spans_are_opt_in(fleet, collector):
    with fleet.policy(trace_layers=True):
        assert named(traced_request(fleet, collector), "kvrelay.layer")


def test_no_prompt_or_secret_reaches_a_trace_a_log_or_a_command_line(fleet, collector):
    parts = [fleet.control, *fleet.instances.values()]
    places = [str(received.span) for received in traced_request(fleet, collector)]
    places += [part.log.read_text() for part in parts]
    for process in (process for part in parts for process in family(part.popen.pid)):
        if is_alive(process):
            places += process.cmdline()
    for private in (PRIVATE, *SECRETS.values()):
        assert not [place[:200] for place in places if private in place]
