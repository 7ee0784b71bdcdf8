"""Prompts with images, on real engines."""

import base64
import io
import itertools
import random
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from kvrelay.v1 import types_pb2 as types
from tests.engines.answers import ask, assert_equal, greedy_chat, words
from tests.engines.checks import assert_pulled
from tests.engines.models import BLOCK, TINY_CHUNK, tiny_args, tiny_vision_model
from tests.engines.traps import background, cut_at
from tests.newest import inspection
from tests.newest.inspected import inspected_pair

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

_seeds = itertools.count()


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    with inspected_pair(folder, tiny_vision_model(), tiny_args()) as engines:
        yield engines


def noise():
    image, saved = random.Random(next(_seeds)).randbytes(64 * 64 * 3), io.BytesIO()
    Image.frombytes("RGB", (64, 64), image).save(saved, "PNG")
    return saved.getvalue()


def inline(png):
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def image(url=None):
    return {"type": "image_url", "image_url": {"url": url or inline(noise())}}


def text(tokens):
    return {"type": "text", "text": words(tokens)}


def encoder_runs(engines, role):
    return inspection.encoder_runs(engines.fleet.folder / role)


def test_only_the_prefill_engine_runs_the_encoder(engines):
    before = {role: encoder_runs(engines, role) for role in ("prefill", "decode")}
    contents = [[image(), text(5)], [text(20), image(), text(300), image(), text(9)]]
    engines.check([greedy_chat(content) for content in contents])
    assert encoder_runs(engines, "prefill") > before["prefill"]
    assert encoder_runs(engines, "decode") == before["decode"]


def test_after_a_cut_the_decode_engine_encodes_only_the_image_that_it_lacks(engines):
    fleet, before = engines.fleet, encoder_runs(engines, "decode")
    body = greedy_chat([image(), text(2 * BLOCK), image(), text(200)])
    with fleet.policy(link_failure_threshold=1000), fleet.kv_rule(cut_at(2 * TINY_CHUNK, 1)):
        answer = ask(fleet["decode-0"].http, body)
        transfer = fleet.transfer(answer)
    assert_equal(answer, ask(engines.plain.http, body))
    assert transfer.state == types.TRANSFER_STATE_RECOMPUTED
    assert transfer.tokens_pulled == 2 * TINY_CHUNK
    assert transfer.tokens_recomputed == answer.usage[0] - 2 * TINY_CHUNK
    assert encoder_runs(engines, "decode") == before + 1
    fleet.assert_clean()


def test_the_next_turn_reuses_the_images_kv(engines):
    first = greedy_chat([image(), text(100)])
    [transfer] = engines.check([first])
    held, runs = transfer.prompt_tokens // BLOCK * BLOCK, encoder_runs(engines, "prefill")
    more = [{"role": "assistant", "content": "So."}, {"role": "user", "content": words(400)}]
    [transfer] = engines.check([first | {"messages": first["messages"] + more}], cached=held)
    assert transfer.prefill_tokens.found == held > 0
    assert encoder_runs(engines, "prefill") == runs


def test_a_drained_engine_lends_the_kv_of_an_image(engines):
    fleet, first = engines.fleet, greedy_chat([image(), text(300)])
    with fleet.drained("prefill-0"):
        held = ask(fleet["decode-0"].http, first).usage[0] // BLOCK * BLOCK
    more = [{"role": "assistant", "content": "So."}, {"role": "user", "content": words(400)}]
    body, runs = first | {"messages": first["messages"] + more}, encoder_runs(engines, "prefill")
    answer = ask(fleet["decode-0"].http, body)
    assert_equal(answer, ask(engines.plain.http, body))
    loan = fleet.final(fleet.transfer(answer).previous_id)
    assert (loan.prefill, loan.tokens_pulled) == ("decode-0", held)
    assert encoder_runs(engines, "prefill") == runs
    fleet.assert_clean()


def test_the_same_text_with_another_image_shares_nothing(engines):
    transfers = [engines.check([greedy_chat([image(), text(301)])])[0] for _ in range(2)]
    assert [(it.tokens_cached, it.prefill_tokens.found) for it in transfers] == [(0, 0)] * 2
    assert transfers[0].prompt_tokens == transfers[1].tokens_pulled


def ask_about_an_image_that_changes(engines):
    """Each engine downloads another image. Returns the answer, and plain vLLM's for the image that
    the decode engine got."""
    served = {}

    class Changing(BaseHTTPRequestHandler):
        def do_GET(self):
            served[_downloader(engines, self.client_address[1])] = content = noise()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)

    with ThreadingHTTPServer(("127.0.0.1", 0), Changing) as server:
        background(server.serve_forever)
        url = f"http://127.0.0.1:{server.server_port}/image.png"
        try:
            answer = ask(engines.fleet["decode-0"].http, greedy_chat([image(url), text(50)]))
        finally:
            server.shutdown()
    same = greedy_chat([image(inline(served["decode-0"])), text(50)])
    return answer, ask(engines.plain.http, same)


def _downloader(engines, port):
    for name, instance in engines.fleet.instances.items():
        if any(it.laddr.port == port for it in instance.engine_processes[0].net_connections()):
            return name
    raise AssertionError(f"no engine downloads from port {port}")


def test_kv_of_another_image_at_the_same_address_is_refused(engines):
    answer, expected = ask_about_an_image_that_changes(engines)
    assert_equal(answer, expected)
    transfer = engines.fleet.transfer(answer)
    assert transfer.failure.reason == types.FAILURE_REASON_PROMPT_MISMATCH
    assert (transfer.tokens_pulled, transfer.tokens_recomputed) == (0, answer.usage[0])
    engines.fleet.assert_clean()


def test_without_the_images_identity_that_kv_would_be_taken(engines):
    folder, part = engines.fleet.folder, inspection.MEDIA_IDENTITY
    with (
        inspection.leaving_behind(folder / "prefill", part),
        inspection.leaving_behind(folder / "decode", part),
    ):
        answer, expected = ask_about_an_image_that_changes(engines)
    assert_pulled(engines.fleet.transfer(answer), answer.usage[0])
    with pytest.raises(AssertionError, match=r"log-probability|differs"):
        assert_equal(answer, expected)
