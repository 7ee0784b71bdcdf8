"""The connector under vLLM's own scheduler, stepped by hand into corners that are rare in a run."""

import copy
import json
import os
import time
from types import SimpleNamespace
from unittest import mock

import pytest

from kvrelay.v1 import connector_pb2 as pb
from kvrelay.v1.types_pb2 import Rank
from kvrelay_connector.messages import Begin, Grant
from kvrelay_connector.scheduler.link import Received
from kvrelay_connector.scheduler.prompt import Prompt
from kvrelay_core.engine_config import ConnectorConfig, Ticket
from kvrelay_core.errors import SetupError
from kvrelay_core.timing import Pulse
from tests.engines.models import BLOCK, ENGINE_ENV, tiny_model

pytestmark = pytest.mark.slow

POOL = 8


class Link:
    attached = True
    pulse = Pulse(lease_duration=600)

    def __init__(self, *_):
        self.reports, self.commands = [], []
        self.send = self.reports.extend

    def receive(self):
        while self.commands:
            yield Received(time.monotonic(), self.commands.pop(0))


@pytest.fixture(scope="module")
def configs():
    # This also undoes vLLM's own edits to the environment, which later tests' engines would get.
    with mock.patch.dict(os.environ, ENGINE_ENV):
        import torch
        from vllm.config import KVTransferConfig
        from vllm.engine.arg_utils import EngineArgs
        from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec

        transfer = KVTransferConfig(**json.loads(ConnectorConfig().kv_transfer_config()))
        config = EngineArgs(
            model=tiny_model(),
            skip_tokenizer_init=True,
            enforce_eager=True,
            max_model_len=POOL * BLOCK,
            max_num_batched_tokens=2 * BLOCK,
            kv_transfer_config=transfer,
        ).create_engine_config()
    config.cache_config.num_gpu_blocks = POOL + 1
    spec = FullAttentionSpec(block_size=BLOCK, num_kv_heads=2, head_size=32, dtype=torch.float32)
    return config, KVCacheConfig(POOL + 1, [], [KVCacheGroupSpec(["layer"], spec)])


@pytest.fixture
def engine(configs, monkeypatch, request):
    from vllm import SamplingParams
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

    from kvrelay_connector.connector import RankReady

    link = Link()
    monkeypatch.setattr("kvrelay_connector.scheduler.half.SidecarLink", lambda *_: link)
    config, caches = configs
    config.cache_config.enable_prefix_caching = getattr(request, "param", True)
    scheduler = Scheduler(config, caches, StructuredOutputManager(config), block_size=BLOCK)
    # Requests get no block hashes here, as if every cached block had been evicted.
    monkeypatch.setattr(scheduler.kv_cache_manager.block_pool, "cache_full_blocks", mock.Mock())
    scheduler.connector.set_xfer_handshake_metadata({0: RankReady(Rank(), "life", {})})

    def add(name, tokens, max_tokens=1, params=None):
        sampling = SamplingParams(max_tokens=max_tokens, extra_args={"kv_transfer_params": params})
        scheduler.add_request(Request(name, [7] * tokens, sampling, None))
        return scheduler.requests[name]

    def step():
        planned = scheduler.schedule()
        names = list(planned.num_scheduled_tokens)
        sampled = [[] if scheduler.requests[name].is_prefill_chunk else [9] for name in names]
        indices = {name: index for index, name in enumerate(names)}
        scheduler.update_from_output(planned, ModelRunnerOutput(names, indices, sampled))
        return planned.kv_connector_metadata.instructions

    pool = scheduler.kv_cache_manager.block_pool
    return SimpleNamespace(scheduler=scheduler, link=link, pool=pool, add=add, step=step)


TICKET = Ticket("prefill", "t", "l", "secret").to_params()
RELEASE = pb.Command(release=pb.Release(lease_id="l"))


def granted(instructions):
    chunks = [i.chunk for i in instructions if isinstance(i, Grant)]
    return [(c.start_token, c.end_token, list(c.blocks[0].block_ids)) for c in chunks]


def test_a_preempted_prefill_keeps_what_it_announced(engine):
    request = engine.add("leg", 3 * BLOCK, params=TICKET)
    [(_, end, first_blocks)] = granted(engine.step())
    assert end == 2 * BLOCK

    engine.scheduler.running.remove(request)
    engine.scheduler._preempt_request(request, time.monotonic())
    assert [engine.pool.blocks[block].ref_cnt for block in first_blocks] == [1, 1]

    assert granted(engine.step()) == []
    [(start, end, [last_block])] = granted(engine.step())
    assert (start, end) == (2 * BLOCK, 3 * BLOCK) and last_block not in first_blocks
    assert request.is_finished() and engine.pool.get_num_free_blocks() == POOL - 3

    assert engine.scheduler.has_requests()  # Or the engine would sleep, and never unpin.
    engine.link.commands.append(RELEASE)
    engine.step()
    assert engine.pool.get_num_free_blocks() == POOL and not engine.scheduler.has_requests()


@pytest.mark.parametrize("engine", [False], ids=["no prefix cache"], indirect=True)
def test_a_prefill_that_cannot_resume_in_its_pins_gives_them_up(engine):
    request = engine.add("leg", 7 * BLOCK, params=TICKET)
    engine.step()
    engine.scheduler.running.remove(request)
    engine.scheduler._preempt_request(request, time.monotonic())
    for _ in range(6):
        engine.step()
    assert request.is_finished()
    [ended] = [r.lease_ended for r in engine.link.reports if r.HasField("lease_ended")]
    assert ended.failure.detail.startswith("preempted after 256")


def test_a_load_is_not_locked_out_by_pins_and_a_stream_that_has_grown(engine):
    """The pins wait for another engine, which is in the same state and waits for this load."""
    engine.add("leg", 4 * BLOCK, params=TICKET)
    stream = engine.add("stream", BLOCK, max_tokens=5 * BLOCK)
    while engine.pool.get_num_free_blocks():
        engine.step()
    engine.add("load", 2 * BLOCK, params=Ticket("decode", "other").to_params())
    digest = Prompt.of([7] * 2 * BLOCK).digest
    order = pb.PullOrder(transfer_id="other", attempt=1, prompt_digest=digest)
    engine.link.commands.append(pb.Command(pull_order=order))

    instructions = [instruction for _ in range(2 * BLOCK) for instruction in engine.step()]
    assert stream.num_preemptions == 1
    assert [i.request_id for i in instructions if isinstance(i, Begin)] == ["load"]


def test_the_first_lease_after_a_quiet_time_follows_the_current_pulse(engine):
    engine.link.pulse = Pulse(lease_duration=0)
    engine.add("leg", BLOCK, params=TICKET)
    assert granted(engine.step()) == []


def test_a_release_may_come_while_the_request_still_runs(engine):
    request = engine.add("leg", 3 * BLOCK, params=TICKET)
    engine.step()
    engine.link.commands.append(RELEASE)
    assert granted(engine.step()) == []
    assert request.is_finished() and engine.pool.get_num_free_blocks() == POOL


def test_a_fault_in_a_hook_costs_the_transfer_and_not_the_engine(engine, monkeypatch):
    monkeypatch.setattr("kvrelay_connector.scheduler.leases.Leases.announce", None)
    request = engine.add("leg", BLOCK, params=TICKET)
    assert engine.step() == []
    assert request.is_finished()
    assert [report.WhichOneof("kind") for report in engine.link.reports] == ["lease_ended"]


def test_what_would_be_served_wrongly_is_refused_by_name(configs):
    from kvrelay_connector.compatibility import check_supported

    config, caches = copy.copy(configs[0]), copy.deepcopy(configs[1])
    config.parallel_config = copy.copy(config.parallel_config)
    config.parallel_config.pipeline_parallel_size = 2
    caches.kv_cache_groups *= 2
    with pytest.raises(SetupError, match="pipeline parallelism or KV caches of kind Full"):
        check_supported(config, caches)


def test_the_fingerprint_names_what_differs(configs, tmp_path):
    import torch

    from kvrelay_connector.compatibility import fingerprint

    config, caches = configs
    backend = SimpleNamespace(get_name=lambda: "backend")
    layer = SimpleNamespace(isa="vec", get_attn_backend=lambda: backend)
    cache, model = torch.empty(1, 2, BLOCK, 64), config.model_config
    (tmp_path / "model.safetensors").write_bytes(b"other weights")

    def differences(owner, name, value):
        before = fingerprint(config, caches, cache)
        with mock.patch.object(owner, name, value):
            return {
                field for field, _ in fingerprint(config, caches, cache).items() - before.items()
            }

    long_rope = {"rope_type": "longrope", "original_max_position_embeddings": 4096}
    with mock.patch.dict(config.compilation_config.static_forward_context, layer=layer):
        assert differences(model, "model", str(tmp_path)) == {"weights"}
        assert differences(model, "dtype", torch.float64) == {"dtype"}
        assert differences(layer, "isa", "amx") == {"packing"}
        assert differences(model.hf_text_config, "rope_parameters", long_rope) == {"model_config"}
        assert differences(model, "max_model_len", 8192) == set()
        with mock.patch.object(model.hf_text_config, "rope_parameters", long_rope):
            assert differences(model, "max_model_len", 8192) == {"long_rope"}


def test_an_adapter_is_known_by_its_weights_and_not_its_name(configs, tmp_path):
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest
    from vllm.v1.request import Request

    from kvrelay_connector.scheduler.half import _prompt

    def prompt_with(folder, weights):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "adapter_model.safetensors").write_bytes(weights)
        adapter = LoRARequest("adapter", 1, str(tmp_path / folder))
        return _prompt(Request("r", [7], SamplingParams(), None, lora_request=adapter))

    assert prompt_with("here", b"1") == prompt_with("there", b"1") != prompt_with("newer", b"2")
