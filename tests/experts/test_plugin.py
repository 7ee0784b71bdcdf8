"""What the plug-in does to a vLLM process before any engine runs."""

import os
import sys
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest

from kvrelay_core.errors import SetupError
from kvrelay_core.experts_config import VARIABLE, ExpertsConfig
from kvrelay_experts.worker.provenance import check_load_format, check_unchanged
from tests.project.tools import run


@pytest.mark.slow
def test_without_the_opt_in_it_imports_nothing_heavy():
    (entry,) = entry_points(group="vllm.general_plugins", name="kvrelay_experts")
    code = f"import sys, {entry.module} as m; m.{entry.attr}(); print(*sys.modules)"
    env = {name: value for name, value in os.environ.items() if name != VARIABLE}
    assert {"vllm", "torch", "grpc"}.isdisjoint(run(sys.executable, "-c", code, env=env).split())


@pytest.mark.parametrize("text", ['{"micro_batches": 17}', '{"split_by": "layer"}', '{"x": 1}', ""])
def test_bad_settings_are_refused(text):
    with pytest.raises(SetupError, match="the settings for remote experts"):
        ExpertsConfig.parse(text)


def test_a_worker_loads_only_the_checkpoint_that_it_announces():
    check_load_format("auto")
    with pytest.raises(SetupError, match="--load-format dummy may load other weights"):
        check_load_format("dummy")
    check_unchanged("a", "a")
    with pytest.raises(SetupError, match="from a to b"):
        check_unchanged("a", "b")


@pytest.mark.slow
def test_a_model_with_an_expert_layer_of_its_own_is_refused():
    from torch import nn
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    from kvrelay_experts.attention.layer import RemoteExperts
    from kvrelay_experts.layers import expert_layers

    class OwnExperts(RoutedExperts):
        pass

    def bare(kind, name):
        layer = kind.__new__(kind)
        nn.Module.__init__(layer)
        layer.layer_name = name
        return layer

    model = nn.Sequential(bare(RemoteExperts, "first"))
    assert list(expert_layers(model, RemoteExperts)) == ["first"]
    model.append(bare(OwnExperts, "second"))
    with pytest.raises(SetupError, match=r"1 of .* would stay local: second is a OwnExperts"):
        expert_layers(model, RemoteExperts)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "field", "value", "named"),
    [
        ("model_config", "enforce_eager", False, "--enforce-eager"),
        ("model_config", "enable_sleep_mode", True, "sleep mode"),
        ("parallel_config", "enable_expert_parallel", True, "--enable-expert-parallel"),
        ("parallel_config", "enable_eplb", True, "--enable-eplb"),
        ("parallel_config", "enable_dbo", True, "dual-batch overlap"),
        ("parallel_config", "prefill_context_parallel_size", 2, "context parallelism"),
        ("scheduler_config", "max_num_batched_tokens", 32769, "--max-num-batched-tokens"),
        ("", "lora_config", object(), "LoRA"),
        ("", "speculative_config", object(), "speculative decoding"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(part, field, value, named):
    from vllm.config import ParallelConfig

    from kvrelay_experts.attention.loader import check_supported

    config = SimpleNamespace(
        model_config=SimpleNamespace(enforce_eager=True, enable_sleep_mode=False),
        parallel_config=ParallelConfig(),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=32768),
        lora_config=None,
        speculative_config=None,
    )
    check_supported(config)
    setattr(getattr(config, part, config), field, value)
    with pytest.raises(SetupError, match=f"remote experts do not support .*{named}"):
        check_supported(config)
