import pytest

from kvrelay_core.address import Address
from kvrelay_core.errors import SetupError
from kvrelay_core.parallelism import Parallelism


@pytest.mark.parametrize(
    ("command", "dp", "tp", "pp"),
    [
        ("serve m --dtype float32 --config-format hf", 1, 1, 1),
        ("-p 2 -d -t x -O3 -cc.mode=1", 1, 1, 1),
        ("-tp 2 -pp 3 -dp 4", 4, 2, 3),
        ("--tensor_parallel_size=2", 1, 2, 1),
        ("--tensor-parallel 2", 1, 2, 1),
        ("-tp=2 --tensor-parallel-size 4", 1, 4, 1),
        ("-dp 2 -dpa 10.0.0.1 -dpp 9000 -dpb mp --data-parallel-rpc-port 1 -dcp 2", 2, 1, 1),
        ("-dp 4 -dpl 4", 4, 1, 1),
        ("-dp 8 -dpl 2 --data-parallel-hybrid-lb", 2, 1, 1),
        ("-dp 8 -dpl 2 -dpr 4", 2, 1, 1),
        ("-dp 8 --data-parallel-rank 0 -tp 2", 1, 2, 1),
        ("-dp 8 -tp 2 --nnodes 2 --node-rank 1 -dph", 4, 2, 1),
        ("-dp 2 -tp 8 -n 2 -r 1 -dpe", 1, 8, 1),
    ],
)
def test_sizes_are_read_as_vllm_reads_them(command, dp, tp, pp):
    assert Parallelism.of(command.split()) == Parallelism(dp, tp, pp)


@pytest.mark.parametrize(
    ("command", "headless"),
    [
        ("-tp 16 --nnodes 2", [False, True]),
        ("-tp 8 -pp 3 -n 3", [False, True, True]),
        ("-tp 16 -dp 2 -n 4 --data-parallel-external-lb", [False, True, False, True]),
    ],
)
def test_only_the_first_host_of_an_engine_has_its_server(command, headless):
    words = [*command.split(), "--master_addr=[fd00::1]", "--node-rank"]
    spans = [Parallelism.of([*words, str(rank)]).span for rank in range(len(headless))]
    assert [span.is_headless for span in spans] == headless
    assert {span.master for span in spans} == {Address("fd00::1", 29501)}


def test_the_command_overrides_its_config_file(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("tensor_parallel_size: 4\ndata-parallel-size: 2\nenforce-eager: true\n")
    assert Parallelism.of(["-tp", "2", "--config", str(config)]) == Parallelism(dp=2, tp=2)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("-tp two", "--tensor-parallel-size.*'two' is not a positive whole number"),
        ("-pp 0", "--pipeline-parallel-size.*'0'"),
        ("-dp 4 -dpl 2", "other hosts.*--data-parallel-hybrid-lb"),
        ("-dpl 0", "other hosts"),
        ("-dp 4 --nnodes 2", "other hosts.*--data-parallel-hybrid-lb"),
        ("-dp 4 -dpl 2 -dpr 2 --headless", "other hosts.*without --headless"),
        ("-dp 2 -tp 2 -n 4 -dph", "each span hosts need --data-parallel-external-lb"),
        ("-dp 2 -dpb ray", "--data-parallel-backend ray"),
        ("-tp 2 -n 2 --headless", "--node-rank above 0"),
        ("-tp 3 -n 2", "3 ranks do not divide among --nnodes 2"),
        ("-tp 2 -n 2 -r 2", "--node-rank 2 must be from 0 to 1"),
        ("-tp 2 -n 2 --master-addr tcp://head", "only a host, not 'tcp://head'"),
        ("-tp 2 -n 2 --master-addr head:29500", "only a host"),
        ("-tp 2 -n 2 --master-addr=", "only a host, not ''"),
        ("-tp 2 -n 2 --master-port 99999", "--master-port must be from 1 to 65535"),
        ("-tp 2 -n2 -r2", "--node-rank 2 must be from 0 to 1"),
        ("-tp 2 -n 2 --distributed-executor-backend ray", "--nnodes is not for Ray"),
        ("--config missing.yaml", "cannot read the engine's --config missing.yaml"),
    ],
)
def test_what_cannot_work_is_named(command, message):
    with pytest.raises(SetupError, match=message):
        Parallelism.of(command.split())


def test_a_wrong_declaration_gets_both_numbers_and_the_flag():
    for declared in (None, 2):
        Parallelism(tp=2).check(declared, "decode")
    with pytest.raises(SetupError, match=r"decode role has 2 ranks .* says 1: pass --ranks 2"):
        Parallelism(tp=2).check(1, "decode")
