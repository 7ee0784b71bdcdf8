"""Embeddings, scores and speech, which are balanced over the engines and never split."""

import contextlib
import io
import signal
import wave
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.v1.admin_pb2 import RequestFilter
from tests.engines.answers import words
from tests.engines.fleet import Fleet
from tests.engines.models import hub_model, tiny_args, tiny_model
from tests.engines.processes import send

pytestmark = [pytest.mark.engine, pytest.mark.matrix]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Of the two embedding engines, one has the connector and the other has none."""
    args = [*tiny_args("embedder", chunk=4096), "--runner", "pooling", "--convert", "embed"]
    with contextlib.closing(Fleet(tmp_path_factory.mktemp("pooling"))) as fleet:
        fleet.serve("prefill-0", tiny_model(), args, proxied=False)
        fleet.serve("decode-0", tiny_model(), args, proxied=False, flags=["--no-connector"])
        fleet.wait_ready()
        yield fleet


@pytest.mark.parametrize(
    ("path", "body", "result"),
    [
        ("/v1/embeddings", {"input": [words(9), words(200)]}, "data"),
        ("/invocations", {"input": words(9)}, "data"),
        ("/pooling", {"input": words(9), "task": "embed"}, "data"),
        ("/v1/score", {"queries": words(3), "documents": [words(9), words(10)]}, "data"),
        ("/v1/rerank", {"query": words(3), "documents": [words(9), words(10)]}, "results"),
        ("/v1/embeddings", {"input": []}, "error"),
    ],
)
def test_an_answer_is_the_engines_own(fleet, path, body, result):
    def numbers(response):
        found = []
        response.json(parse_float=lambda text: found.append(float(text)))
        return found

    with fleet["decode-0"].engine_http() as engine:
        expected = engine.post(path, json=body)
    for instance in fleet.instances.values():
        got = instance.http.post(path, json=body)
        assert got.status_code == expected.status_code and got.json()[result]
        assert numbers(got) == pytest.approx(numbers(expected), abs=1e-4)


def test_both_roles_take_a_share_and_either_takes_over_from_the_other(fleet):
    def embed(count):
        response = fleet["decode-0"].http.post("/v1/embeddings", json={"input": words(300 + count)})
        assert response.status_code == 200, response.text
        wanted = RequestFilter(id=response.headers["x-request-id"])
        return next(fleet.admin.requests(wanted)).legs[0].instance

    with ThreadPoolExecutor(8) as threads:
        shares = Counter(threads.map(embed, range(80)))
        assert min(shares[name] for name in fleet.ids) >= 16, shares
        send(fleet["prefill-0"].engine_processes, signal.SIGKILL)
        assert set(threads.map(embed, range(8))) == {"decode-0"}


@pytest.mark.trained
def test_speech_and_an_encoder_are_served_without_the_connector_at_either_sidecar(tmp_path):
    pytest.importorskip("soundfile", reason="it needs vLLM's audio extra")
    speech, encoder = map(hub_model, ("openai/whisper-tiny", "intfloat/e5-small-v2"))
    with wave.open(audio := io.BytesIO(), "wb") as tone:
        tone.setparams((1, 2, 16_000, 0, "NONE", ""))
        tone.writeframes(bytes(range(0, 256, 4)) * 500)
    data = {"model": speech, "language": "en", "temperature": 0, "max_completion_tokens": 8}
    form = {"files": {"file": ("a.wav", audio.getvalue())}, "data": data}
    with contextlib.closing(Fleet(tmp_path)) as fleet:
        for name, model in (("both-0", speech), ("both-1", encoder)):
            args = ["--enforce-eager", "--dtype", "float32", "--max-num-batched-tokens", 2048]
            fleet.serve(name, model, args, proxied=False, flags=["--no-connector"])
        fleet.wait_ready()
        with fleet["both-0"].engine_http() as engine:
            expected = engine.post("/v1/audio/transcriptions", **form).json()["text"]
        for client in (instance.http for instance in fleet.instances.values()):
            assert client.post("/v1/audio/transcriptions", **form).json()["text"] == expected
            embedded = client.post("/v1/embeddings", json={"model": encoder, "input": "a river"})
            assert len(embedded.json()["data"][0]["embedding"]) == 384
        assert [it.legs[0].instance for it in fleet.admin.requests()] == ["both-1", "both-0"] * 2
