"""Whatever plain vLLM answers is the right answer."""

import itertools

import pytest

from kvrelay.v1.admin_pb2 import TransferFilter
from tests.engines.api import cases
from tests.engines.api.cases import CHAT, COMPLETIONS, MESSAGES, RESPONSES, request
from tests.engines.api.replies import assert_same, digest
from tests.engines.checks import assert_pulled
from tests.engines.models import BLOCK

pytestmark = [pytest.mark.engine, pytest.mark.every_release(matrix=True)]

_turns = itertools.count()


def compare(fleet, plain, path, body, method="POST", **options):
    """Ask each sidecar in turn and the plain engine. Returns our response and its transfers."""
    turn = next(_turns)
    gateway = list(fleet.instances.values())[turn % 2]
    options["headers"] = {"x-request-id": f"turn-{turn}", **options.get("headers", {})}
    ours, theirs = (to.http.request(method, path, json=body, **options) for to in (gateway, plain))
    assert_same(digest(ours), digest(theirs))
    transfers = fleet.admin.transfers(TransferFilter(request_id=f"turn-{turn}"))
    return ours, [fleet.final(transfer.id) for transfer in transfers]


@pytest.mark.parametrize("case", cases.FIXED + cases.GENERATED, ids=lambda case: case.name)
def test_a_request_is_answered_as_plain_vllm_answers_it(fleet, plain, case):
    response, transfers = compare(fleet, plain, case.path, case.body)

    if case.served == cases.REJECTED:
        assert 400 <= response.status_code < 500
        return
    assert (response.status_code, response.headers["x-kvrelay-mode"]) == (200, case.served)
    if case.served == cases.WHOLE:
        assert response.headers["x-kvrelay-reason"] and not transfers
        return
    assert len(transfers) == case.transfers
    for transfer in transfers:
        assert_pulled(transfer, transfer.prompt_tokens)
    assert any(t.tokens_pulled > BLOCK for t in transfers) or case.name == "1 ids"


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, RESPONSES, MESSAGES])
def test_cached_tokens_are_real_hits_and_never_pulled_ones(fleet, plain, path, stream):
    streaming = cases.USAGE if path in (COMPLETIONS, CHAT) else cases.STREAM
    body = request(path, **streaming if stream else {})
    _, [first] = compare(fleet, plain, path, body)
    assert_pulled(first, first.prompt_tokens)

    response, [second] = compare(fleet, plain, path, body)
    cached = (first.prompt_tokens - 1) // BLOCK * BLOCK
    assert_pulled(second, first.prompt_tokens, cached)
    assert f'_tokens":{cached}' in response.text.replace(" ", "")


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, RESPONSES, MESSAGES])
def test_prefix_keys_show_in_no_answer_from_one_engine(fleet, plain, path):
    with fleet.policy(min_remote_tokens=1_000_000):
        for fields in ({}, cases.STREAM, {"temperature": "hot"}):
            response, _ = compare(fleet, plain, path, request(path, **fields))
            assert response.headers["x-kvrelay-mode"] == "local"
            assert "kvrelay" not in response.text


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT, RESPONSES, MESSAGES])
def test_the_comparison_tells_two_answers_apart(plain, path, stream):
    # The two prompts are equally long, so nothing but the generated text can differ.
    first, other = (
        plain.http.post(path, json=request(path, content, stream=stream))
        for content in ("river " * 50 + "bell", "stone " * 50 + "bell")
    )
    with pytest.raises(AssertionError, match=r"(text|content|delta): "):
        assert_same(digest(other), digest(first))


def test_samples_cost_one_prefill(fleet, plain):
    def computed():
        name = "vllm:prompt_tokens_by_source_total:local_compute"
        return [instance.engine_metrics()[name] for instance in fleet.instances.values()]

    before = computed()
    body = request(COMPLETIONS, prompt=cases.ids(700), n=4, temperature=1, seed=3)
    _, [transfer] = compare(fleet, plain, COMPLETIONS, body)
    assert_pulled(transfer, 700)
    on_prefill, on_decode = (now - then for now, then in zip(computed(), before, strict=True))
    assert on_prefill == 700 and on_decode <= 3 * BLOCK


def test_the_adapter_changes_the_answer_and_shares_no_kv_with_the_base(fleet, plain):
    body = request(COMPLETIONS)
    texts = set()
    for model in ("tiny", "adapter"):
        response, [transfer] = compare(fleet, plain, COMPLETIONS, body | {"model": model})
        assert_pulled(transfer, transfer.prompt_tokens)
        texts.add(response.json()["choices"][0]["text"])
    assert len(texts) == 2


def test_a_client_cannot_choose_a_transfer(fleet, plain):
    forged = {"kvrelay": {"leg": "decode", "transfer_id": "forged"}, "do_remote_prefill": True}
    body = request(COMPLETIONS)
    response = fleet["decode-0"].http.post(
        COMPLETIONS,
        json=body | {"kv_transfer_params": forged},
        headers={"x-kvrelay-transfer-id": "forged"},
    )
    assert_same(digest(response), digest(plain.http.post(COMPLETIONS, json=body)))
    assert_pulled(fleet.transfer(response), response.json()["usage"]["prompt_tokens"])


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", {"prompt": "a café in the rain"}),
        ("/tokenize", {"messages": [{"role": "user", "content": "hello"}]}),
        ("/tokenize", {"model": "absent", "prompt": "a"}),
        ("/detokenize", {"model": "tiny", "tokens": [500, 501]}),
        ("/v1/messages/count_tokens", request(MESSAGES, max_tokens=..., temperature=...)),
        ("/v1/responses/resp_absent/cancel", None),
    ],
)
def test_routes_that_generate_nothing(fleet, plain, path, body):
    assert compare(fleet, plain, path, body)[1] == []


@pytest.mark.parametrize("path", ["/v1/models", "/version", "/v1/responses/resp_absent", "/absent"])
def test_routes_that_only_read(fleet, plain, path):
    assert compare(fleet, plain, path, None, "GET")[1] == []


@pytest.mark.parametrize("path", [COMPLETIONS, MESSAGES])
@pytest.mark.parametrize("content", [b"", b'{"prompt": "a', b"[]", b'{"prompt": "\xff"}'])
def test_malformed_bodies(fleet, plain, path, content):
    headers = {"content-type": "application/json"}
    response, _ = compare(fleet, plain, path, None, content=content, headers=headers)
    assert response.status_code == 400


def test_a_wrong_api_key(fleet, plain):
    headers = {"authorization": "Bearer wrong"}
    response, _ = compare(fleet, plain, COMPLETIONS, request(COMPLETIONS), headers=headers)
    assert response.status_code == 401


def test_a_stored_response_is_found_and_continued_through_any_sidecar(fleet, plain):
    first, second = request(RESPONSES), request(RESPONSES)

    def conversation(opens, reads, continues):
        opening = opens.http.post(RESPONSES, json=first)
        stored = opening.json()["id"]
        if opens is not plain:
            assert_pulled(fleet.transfer(opening), opening.json()["usage"]["input_tokens"])
        read = reads.http.get(f"{RESPONSES}/{stored}")
        chained = continues.http.post(RESPONSES, json=second | {"previous_response_id": stored})
        assert (read.status_code, chained.status_code) == (200, 200)
        return [digest(read), digest(chained)]

    ours = conversation(fleet["decode-0"], fleet["prefill-0"], fleet["prefill-0"])
    assert_same(ours, conversation(plain, plain, plain))


def test_a_20_mib_request_goes_through(fleet, plain):
    body = request(COMPLETIONS, user="x" * (20 << 20))
    response, [transfer] = compare(fleet, plain, COMPLETIONS, body)
    assert_pulled(transfer, response.json()["usage"]["prompt_tokens"])
