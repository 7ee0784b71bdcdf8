"""Lists of prompts, stored responses, and the routes that need no pairing."""

import pytest

from kvrelay_sidecar.api.eligibility import PROMPTS_AT_ONCE
from tests.sidecar.rig import MESSAGES, OPENING, PROMPT, payloads, until

SAME_ID = {"x-request-id": "same"}
RESPONSES = "/v1/responses"


@pytest.mark.parametrize("prompts", [["One?", "no question", "Three?"], [[63], [1, 2, 3]]])
async def test_each_prompt_of_a_list_has_its_own_transfer(rig, prompts):
    p, d = await rig.start("p", "d")
    body = {"prompt": prompts, "n": 2, "max_tokens": 3}
    relayed = await p.post(body, headers=SAME_ID)
    assert len({seen.ticket["transfer_id"] for seen in d.engine.seen}) == len(prompts)
    assert relayed.headers["x-kvrelay-transfer-id"] == "transfer-1"
    assert relayed.json == (await p.post(body, base=d.engine_url, headers=SAME_ID)).json

    def by_choice(result):
        chunks = payloads(result.body)
        return sorted(chunks[:-1], key=lambda chunk: chunk["choices"][0]["index"]), chunks[-1]

    body |= {"stream": True, "stream_options": {"include_usage": True}}
    relayed = await p.post(body, headers=SAME_ID)
    assert by_choice(relayed) == by_choice(await p.post(body, base=d.engine_url, headers=SAME_ID))
    assert relayed.body.count(b"[DONE]") == 1
    await rig.idle()


@pytest.mark.parametrize("stream", [False, True])
async def test_one_bad_prompt_refuses_the_whole_list(rig, stream):
    p, d = await rig.start("p", "d")
    d.engine.fail("hang", after=2 if stream else 0)
    result = await p.post({"prompt": ["fine?", "x" * 5000], "stream": stream})
    assert (result.status, result.json["error"]["message"]) == (400, "The prompt is too long.")
    await rig.idle()


async def test_a_long_list_runs_a_bounded_number_of_prompts_at_once(rig):
    (d,) = await rig.start("d")
    d.engine.fail("hang")
    answer = d.begin({"prompt": ["a?"] * (PROMPTS_AT_ONCE + 3)})
    await until(lambda: d.engine.running >= PROMPTS_AT_ONCE)
    assert len(d.context.requests) == PROMPTS_AT_ONCE
    d.engine.resume.set()
    choices = (await answer).json["choices"]
    assert [choice["text"] for choice in choices] == [OPENING] * (PROMPTS_AT_ONCE + 3)


async def test_a_request_that_cannot_be_split_says_why(rig):
    p, d = await rig.start("p", "d")
    result = await d.post(PROMPT | {"prompt_logprobs": 0})
    assert result.headers["x-kvrelay-mode"] == "local"
    assert result.headers["x-kvrelay-reason"] == "prompt_logprobs"
    assert not p.engine.seen


@pytest.mark.parametrize("chosen", [{}, {"request_id": "my own id"}])
async def test_a_stored_response_is_found_through_any_sidecar(rig, chosen):
    p, d1, d2 = await rig.start("p", "d1", "d2")
    rig.control.peers["d1"].ClearField("state")
    created = (await d1.post({"input": "Tell me?"} | chosen, RESPONSES)).json
    rig.control.peers["d1"].state = rig.control.peers["d2"].state
    assert list(d2.engine.stored) == [created["id"]]
    assert not p.engine.stored

    assert (await p.call("GET", f"{RESPONSES}/{created['id']}")).json == created
    chained = await d1.post({"input": "More?", "previous_response_id": created["id"]}, RESPONSES)
    assert chained.headers["x-kvrelay-reason"] == "chained_response"
    assert (await d1.call("GET", f"{RESPONSES}/{chained.json['id']}")).json == chained.json
    assert (await p.call("GET", f"{RESPONSES}/absent")).status == 404


async def test_the_cluster_looks_like_one_server_with_every_model(rig):
    (d1,) = await rig.start("d1")
    await rig.add("d2", model="other")
    await rig.add("d3", model="other")
    await rig.all_ready()
    listing = (await d1.call("GET", "/v1/models")).json
    assert [card["id"] for card in listing["data"]] == ["story", "other"]
    for path in ("/tokenize", "/v1/messages/count_tokens"):
        for model in ("story", "other"):
            result = await d1.post(MESSAGES | {"model": model}, path)
            assert result.json == {"route": path, "model": model}
    assert (await d1.call("GET", "/version")).json["route"] == "/version"
    assert (await d1.call("OPTIONS", "/v1/completions")).json["route"] == "/v1/completions"
    assert (await d1.call("POST", "/ping")).status == 200


async def test_administrative_routes_are_on_neither_listener(rig):
    (d,) = await rig.start("d")
    for path in (
        "/reset_prefix_cache",
        "/v1/load_lora_adapter",
        "/inference/v1/generate",
        "/sleep",
    ):
        assert (await d.post({}, path, base=d.engine_url)).status == 200
        assert (await d.post({}, path, base=d.sidecar.identity.peer_url)).status == 404
        result = await d.post({}, path)
        assert result.status == 404 and f"does not serve {path}: " in result.json["detail"]
    assert (await d.post({}, "/v1/unheard-of")).json == {"detail": "Not Found"}
    assert (await d.call("GET", "/v1/completions")).json == {"detail": "Method Not Allowed"}


@pytest.mark.parametrize(
    ("hashings", "reason"),
    [(("a", "a"), None), (("a", "b"), "multimodal"), (("a", ""), "multimodal")],
    ids=["alike", "another path", "a released engine"],
)
async def test_an_image_is_split_only_if_every_engine_hashes_it_alike(rig, hashings, reason):
    _, d = await rig.start("p", "d")
    for name, hashing in zip("pd", hashings, strict=True):
        rig.control.change(name, media_hashing=hashing)
    await until(lambda: d.context.directory.get("p").media_hashing == hashings[0])
    await until(lambda: d.context.directory.get("d").media_hashing == hashings[1])
    content = [{"type": "image_url", "image_url": {"url": "data:"}}, {"type": "text", "text": "?"}]
    await d.post({"messages": [{"role": "user", "content": content}]}, "/v1/chat/completions")
    [asked] = rig.control.got("pair")
    assert (asked.local_reason or None, asked.prompt_tokens > 1024) == (reason, True)
