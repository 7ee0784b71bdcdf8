"""Other shapes of engines and pools, other models, and what is refused."""

import contextlib
import signal

import pytest

import kvrelay.client
from tests.engines.answers import ask, ask_all, assert_equal, greedy, token_ids
from tests.engines.experts.pool import (
    TOKENS,
    PooledFleet,
    check_alone,
    check_disaggregated,
)
from tests.engines.fleet import START_SECONDS, Engine, http, metrics
from tests.engines.models import (
    ENGINE_ENV,
    GRANITE_LAYERS,
    TINY_LAYERS,
    TORCH_ROPE,
    engine_args,
    hub_model,
    tiny_args,
    tiny_model,
)
from tests.engines.processes import Process, eventually, free_port

pytestmark = [pytest.mark.engine, pytest.mark.matrix]

BY_TOKEN = ["--micro-batches", 2, "--split-by", "token"]
BY_REQUEST = ["--micro-batches", 2, "--split-by", "request"]


@contextlib.contextmanager
def beside_plain(folder, model, args):
    with (
        contextlib.closing(Engine(folder / "plain.log", model, args)) as plain,
        contextlib.closing(PooledFleet(folder)) as fleet,
    ):
        yield fleet, plain
        fleet.assert_clean()


def check_every_way(fleet, plain, make_bodies, calls_per_token):
    fleet.wait_ready()
    plain.wait_ready()
    growth = check_disaggregated(fleet, plain, make_bodies("together"), calls_per_token)
    assert all(worker[TOKENS] for worker in growth)
    for name, instance in fleet.instances.items():
        check_alone(fleet, plain, instance, make_bodies(name), calls_per_token)


def random_prompts(seed):
    return [greedy(token_ids(length, seed), 12) for length in (131, 257, 500)]


def test_attention_with_tp_2_on_four_shards_and_a_spare(tmp_path):
    model, tp2 = tiny_model("moe"), [*tiny_args(), "-tp", 2]
    with beside_plain(tmp_path, model, tiny_args()) as (fleet, plain):
        fleet.add_workers(5, model, [*tiny_args(), "-tp", 2, "-pp", 2])
        fleet.attend("prefill-0", model, tp2, "--ranks", 2, *BY_TOKEN)
        fleet.attend("decode-0", model, tp2, "--ranks", 2, *BY_REQUEST)
        # The ranks share a step's rows between them, and each row goes to both slices.
        check_every_way(fleet, plain, random_prompts, 2 * TINY_LAYERS)
        # Eight experts of three 128 x 128 matrices, in float32.
        whole = TINY_LAYERS * 8 * 3 * 128 * 128 * 4
        for worker in fleet.workers:
            assert metrics(worker.http)["kvrelay_ffn_weight_bytes"] == whole / 4

        # The first shard has the spare, which moves when the last one loses its only worker.
        def holders():
            return [list(shard.ready) for shard in fleet.admin.status().expert_pools[0].shards]

        def spare_has_moved():
            assert [len(ready) for ready in holders()] == [1] * 4 and [lost.id] not in holders()

        (lost,) = (worker for worker in fleet.workers if [worker.id] == holders()[-1])
        lost.signal(signal.SIGKILL)
        fleet.workers.remove(lost)
        eventually(spare_has_moved, START_SECONDS, interval=0.3)
        fleet.wait_ready()
        check_disaggregated(fleet, plain, random_prompts("moved"), 2 * TINY_LAYERS)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.every_release
def test_kvrelay_up_keeps_shared_experts_and_dense_layers_local(tmp_path, tp):
    model, args = tiny_model("shared-experts"), [*tiny_args(max_len=1024, chunk=1024), *TORCH_ROPE]
    port, control = free_port(), free_port(2)
    command = ["kvrelay_cli", "up", "--model", model, "--prefill", 0, "--ffn", 1, *BY_REQUEST]
    command += ["--port", port, "--control-port", control, "--state-dir", tmp_path / "state"]
    command += [f"--decode-args=-tp {tp}"]
    with (
        contextlib.closing(Engine(tmp_path / "plain.log", model, args)) as plain,
        contextlib.closing(Process([*command, "--", *args], tmp_path / "up.log", ENGINE_ENV)) as up,
        contextlib.closing(kvrelay.client.connect(f"127.0.0.1:{control}")) as admin,
    ):

        def serving():
            up.check_running()
            assert "Serving at" in up.log.read_text()

        eventually(serving, START_SECONDS, interval=0.3)
        plain.wait_ready()
        bodies = random_prompts("up")
        answers = ask_all([http(f"http://127.0.0.1:{port}")], bodies)
        for body, answer in zip(bodies, answers, strict=True):
            assert_equal(answer, ask(plain.http, body))
        computed = sum(sum(answer.usage) - 1 for answer in answers)
        assert metrics(http(admin.instance("ffn-0").url))[TOKENS] == computed * (TINY_LAYERS - 1)
        assert up.signal(signal.SIGTERM) == 0


@pytest.mark.trained
def test_granite(tmp_path):
    granite = hub_model("ibm-granite/granite-3.1-1b-a400m-instruct")
    args = engine_args(chunk=256, blocks=32, max_len=1024)

    def stories(seed):
        topics = ("a lighthouse keeper", "the last train of the night", "a city under the sea")
        return [
            greedy(f"{seed}, {topic}. " + f"This is a story about {topic}. " * 20, 12)
            for topic in topics
        ]

    with beside_plain(tmp_path, granite, args) as (fleet, plain):
        fleet.add_workers(2, granite, [*args, "-pp", 2])
        fleet.attend("prefill-0", granite, args, *BY_TOKEN)
        fleet.attend("decode-0", granite, args, *BY_REQUEST)
        check_every_way(fleet, plain, stories, GRANITE_LAYERS)


def test_what_cannot_be_served_is_refused_at_start_up(tmp_path):
    with contextlib.closing(PooledFleet(tmp_path)) as fleet:
        fleet.add_workers(1, tiny_model(), tiny_args())
        dense = fleet.attend("decode-0", tiny_model(), tiny_args())
        lora = fleet.attend("decode-1", tiny_model("moe"), [*tiny_args(), "--enable-lora"])
        for process, cause in (
            (fleet.workers[0], "LlamaForCausalLM has no layer of routed experts"),
            (dense, "LlamaForCausalLM has no layer of routed experts"),
            (lora, "remote experts do not support LoRA"),
        ):
            assert process.popen.wait(START_SECONDS) == 1
            assert cause in process.log.read_text()
