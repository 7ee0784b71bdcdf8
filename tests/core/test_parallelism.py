import pytest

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
    ],
)
def test_sizes_are_read_as_vllm_reads_them(command, dp, tp, pp):
    assert Parallelism.of(command.split()) == Parallelism(dp, tp, pp)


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
