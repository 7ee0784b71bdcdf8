"""DP x TP x PP against each role's declared size, before anything loads."""

import os
import subprocess
import sys

import pytest

from kvrelay_cli.up.pool import pool_options
from kvrelay_core.errors import SetupError
from kvrelay_core.experts_config import VARIABLE, ExpertsConfig, Split
from kvrelay_core.parallelism import Parallelism
from tests.engines.processes import free_port


def kvrelay(*arguments, **env):
    command = [sys.executable, "-m", "kvrelay_cli", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env, timeout=60)
    assert done.returncode == 1, done
    return done.stderr


@pytest.fixture
def attention(tmp_path):
    """Runs a sidecar whose engine only says how it was started."""
    engine = tmp_path / "vllm"
    engine.write_text(f'#!/bin/sh\necho "started with $*"\necho "${VARIABLE}" > {tmp_path}/env\n')
    engine.chmod(0o700)

    def run(flags, vllm_args):
        fixed = ["--role=decode", "--listen=127.0.0.1:0", f"--control=127.0.0.1:{free_port()}"]
        engine_command = ["--", engine, "serve", "m", *vllm_args.split()]
        return kvrelay("sidecar", "--remote-experts", *fixed, *flags.split(), *engine_command)

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vllm_args", "size", "mode"),
    [("-tp 2", 2, "token"), ("-tp 2", 2, "request"), ("-dp 2 -tp 2", 4, "token"), ("", 1, "token")],
)
def test_attention_of_the_declared_size_is_started(attention, tmp_path, vllm_args, size, mode):
    said = attention(f"--ranks {size} --split-by {mode} --micro-batches 2", vllm_args)
    assert "started with" in said and "--load-format kvrelay_experts" in said
    config = ExpertsConfig.parse((tmp_path / "env").read_text())
    assert (config.split_by, config.micro_batches) == (mode, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vllm_args", "size", "ranks"), [("-tp 2", 1, 2), ("", 2, 1), ("-dp 2 -tp 2", 2, 4)]
)
def test_attention_of_another_size_is_refused(attention, vllm_args, size, ranks):
    said = attention(f"--ranks {size} --split-by token", vllm_args)
    assert f"the attention (decode) role has {ranks} ranks" in said
    assert f"--ranks says {size}" in said and "started with" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "vllm_args", "cause"),
    [
        ("--ffn-timeout 20", "", "--ffn-timeout (20) must be less than --ffn-deadline (10)"),
        ("", "--load-format dummy", "sets the engine's --load-format itself"),
    ],
)
def test_other_mistakes_are_refused_as_early(attention, flags, vllm_args, cause):
    said = attention(flags, vllm_args)
    assert cause in said and "started with" not in said


@pytest.mark.slow
@pytest.mark.parametrize(
    ("vllm_args", "size", "ranks"), [("-tp 2", 1, 2), ("-dp 3", 2, 3), ("-dp 2 -tp 2 -pp 2", 4, 8)]
)
def test_a_worker_refuses_a_pool_of_another_size_before_it_imports_torch(vllm_args, size, ranks):
    arguments = ["ffn", "m", "--ranks", size, "--", *vllm_args.split()]
    said = kvrelay(*arguments, PYTHONPROFILEIMPORTTIME="1")
    assert f"the ffn role has {ranks} ranks" in said and f"--ranks says {size}" in said
    assert "typer" in said and "torch" not in said


@pytest.mark.slow
@pytest.mark.parametrize(("model", "said"), [("m", "role has 2 ranks"), ("", "give the MODEL")])
def test_a_workers_model_may_come_from_the_environment(model, said):
    assert said in kvrelay("ffn", "--ranks", 1, "--", "-tp", 2, KVRELAY_MODEL=model)


@pytest.mark.parametrize(
    ("workers", "ffn_args", "sizes"),
    [
        (1, "", Parallelism()),
        (3, "", Parallelism(dp=3)),
        (2, "-tp 2", Parallelism(tp=2)),
        (4, "--pipeline-parallel-size 2", Parallelism(dp=2, pp=2)),
        (4, "-dp 2 -tp 2", Parallelism(dp=2, tp=2)),
    ],
)
def test_up_makes_replicas_of_what_the_shards_leave(workers, ffn_args, sizes):
    pool = pool_options(workers, ["-tp", "8"], ffn_args.split(), 1, Split.TOKEN)
    assert Parallelism.of(pool.vllm_args) == sizes


@pytest.mark.parametrize(
    ("workers", "ffn_args", "ranks"), [(1, "-tp 2", 2), (3, "-pp 2", 2), (2, "-dp 2 -tp 2", 4)]
)
def test_up_refuses_a_pool_of_another_size(workers, ffn_args, ranks):
    with pytest.raises(SetupError, match=f"the ffn role has {ranks} ranks .* --ffn says {workers}"):
        pool_options(workers, [], ffn_args.split(), 1, Split.TOKEN)
