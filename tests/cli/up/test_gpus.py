"""How `kvrelay up` shares out GPUs, on hosts whose nvidia-smi is a script."""

import os
from dataclasses import replace

import pytest

from kvrelay_cli.up import gpus, plan
from kvrelay_cli.up.inventory import VISIBLE, find_gpus
from kvrelay_cli.up.pool import pool_options
from kvrelay_core.errors import SetupError
from tests.cli.processes import fake_gpus

OPTIONS = plan.Options("m", 1, 1, 0, 0, None, None, (), ())
UUIDS = ["GPU-8932f937-d72c-4106", "MIG-GPU-8932f937/1/0"]


@pytest.fixture
def host(tmp_path, monkeypatch):
    def host(count, visible=None):
        monkeypatch.setenv("PATH", fake_gpus(tmp_path, count))
        monkeypatch.delenv(VISIBLE, raising=False)
        if visible is not None:
            monkeypatch.setenv(VISIBLE, visible)

    return host


def cluster(prefill=(1, ""), decode=(1, ""), ffn=0):
    return replace(
        OPTIONS,
        prefill=prefill[0],
        decode=decode[0],
        prefill_args=tuple(prefill[1].split()),
        decode_args=tuple(decode[1].split()),
        pool=pool_options(ffn, [], [], 1, "request"),
    )


def planned(options, folder):
    """For each part: its visible devices, the fraction that `up` adds, and its locks."""
    assignments = gpus.assign(find_gpus(), plan.gpu_demands(options))
    parts = plan.ClusterPlan(options, plan.Addresses.claim(0, 0), folder, assignments=assignments)

    def values(part, option):
        return [word.partition("=")[2] for word in part.arguments if word.startswith(f"{option}=")]

    return {
        part.name: (
            part.assignment.env.get(VISIBLE),
            *map(float, values(part, gpus.MEMORY_OPTION)),
            *map(os.path.basename, values(part, "--start-lock")),
        )
        for part in [*parts.sidecars(), *parts.ffn_workers()]
    }


@pytest.mark.parametrize(
    ("count", "visible", "found"),
    [
        (3, None, ["0", "1", "2"]),
        (0, None, []),
        (4, "3, 1", ["3", "1"]),
        (4, "2,-1,0", ["2"]),
        (4, "", []),
        (2, ",".join(UUIDS), UUIDS),
    ],
)
def test_the_users_choice_of_gpus_comes_before_the_hosts(host, count, visible, found):
    host(count, visible)
    assert find_gpus() == found


@pytest.mark.parametrize(
    ("visible", "message"),
    [("0,2", "has 2, and this host's GPUs are 0, 1"), ("1,1", "1 twice"), ("all", "'all'")],
)
def test_a_choice_that_cuda_would_silently_cut_short_is_named(host, visible, message):
    host(2, visible)
    with pytest.raises(SetupError, match=message):
        find_gpus()


def test_with_enough_gpus_each_rank_has_its_own(host, tmp_path):
    host(8)
    assert planned(cluster((1, "-tp 2"), (1, "-tp 2 -dp 2"), ffn=2), tmp_path) == {
        "decode-0": ("0,1,2,3",),
        "prefill-0": ("4,5",),
        "ffn-0": ("6",),
        "ffn-1": ("7",),
    }
    host(8, ",".join(UUIDS))
    assert planned(cluster(), tmp_path) == {"prefill-0": (UUIDS[0],), "decode-0": (UUIDS[1],)}


def test_with_too_few_the_roles_stay_apart_and_divide_the_memory(host, tmp_path):
    host(2)
    assert planned(cluster((2, ""), (2, "")), tmp_path) == {
        **dict.fromkeys(("prefill-0", "prefill-1"), ("0", 0.45, "gpu-0.lock")),
        **dict.fromkeys(("decode-0", "decode-1"), ("1", 0.45, "gpu-1.lock")),
    }


def test_only_the_parts_that_share_are_held_back(host, tmp_path):
    host(3)
    assert planned(cluster((1, "-tp 2"), (2, "")), tmp_path) == {
        "prefill-0": ("0,1",),
        "decode-0": ("2", 0.45, "gpu-2.lock"),
        "decode-1": ("2", 0.45, "gpu-2.lock"),
    }


def test_a_fraction_that_the_user_gave_is_kept_and_the_rest_divided(host, tmp_path):
    host(1)
    (config := tmp_path / "vllm.yaml").write_text("gpu_memory_utilization: 0.3")
    for arguments in (f"--config {config}", "--gpu-memory-util 0.3"):
        assert planned(cluster((1, arguments), (2, "")), tmp_path) == {
            "prefill-0": ("0", "gpu-0.lock"),
            **dict.fromkeys(("decode-0", "decode-1"), ("0", 0.3, "gpu-0.lock")),
        }


def test_fractions_that_overfill_a_gpu_get_a_warning():
    demands = plan.gpu_demands(cluster(*[(1, "--gpu-memory-utilization 0.8")] * 2))
    assert "adds up to 1.6" in list(gpus.describe(gpus.assign(["0"], demands), demands))[-1]


@pytest.mark.parametrize(("count", "arguments"), [(0, "-tp 2"), (4, "--device-ids 3")])
def test_with_no_gpus_or_the_users_own_placement_nothing_is_added(host, tmp_path, count, arguments):
    host(count)
    assert set(planned(cluster((1, arguments)), tmp_path).values()) == {(None,)}


def test_a_driver_that_does_not_answer_gets_a_warning(host, tmp_path, capsys):
    host(2)
    [script] = tmp_path.rglob("nvidia-smi")
    script.write_text("#!/bin/sh\nexit 9\n")
    assert find_gpus() == []
    assert "nvidia-smi cannot list the GPUs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-tp 2", "prefill-0 needs 2 GPUs, one for each rank, and this host has 1"),
        ("--gpu-memory-utilization 0.9", "GPU 0 has no memory left for decode-0"),
        ("-tp 2 --nnodes 2", "runs on one host"),
    ],
)
def test_what_cannot_fit_is_named(host, tmp_path, arguments, message):
    host(1)
    with pytest.raises(SetupError, match=message):
        planned(cluster((1, arguments)), tmp_path)
