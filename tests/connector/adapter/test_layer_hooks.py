"""When each layer's cache may be sent, given the hooks that a forward pass fires."""

from unittest import mock

import pytest

from tests.connector.adapter.test_compatibility import setting
from tests.connector.transfers import finish

pytestmark = [pytest.mark.slow, pytest.mark.every_release]


def published(engine):
    """The layers that one forward pass publishes before it ends, hook by hook."""
    publisher = engine.workers[0].connector._worker.publisher
    with mock.patch.object(publisher, "layer_computed") as layer_computed:
        finish(engine, engine.add("r", 5))
    return [call.args for call in layer_computed.call_args_list]


def as_ordinary_attention(*numbers):
    def edit(config):
        from vllm.model_executor.layers.attention import Attention

        layers = config.compilation_config.static_forward_context
        for name in (f"model.layers.{number}.attn" for number in numbers):
            layers[name] = mock.Mock(Attention, is_draft_layer=False, **vars(layers[name]))

    return edit


def test_a_state_is_published_when_a_later_layer_begins(start):
    engine = start("recurrent", edit=as_ordinary_attention(1, 3))
    assert published(engine) == [(0,), (1,), (0, 2), (3,)]


def test_a_draft_layer_is_not_published_when_its_attention_first_runs(start):
    engine = start(speculation="draft_model", edit=as_ordinary_attention(0, 1))
    assert published(engine) == [(1,), (2,)]  # By its name, the draft's layer comes first.


def test_no_layer_is_published_after_the_first_of_several_micro_batches(start):
    assert published(start("recurrent", edit=setting("parallel_config.ubatch_size", 2))) == []


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_module_that_fires_no_hook_is_watched_unless_it_is_compiled(start, is_compiled):
    import torch
    from vllm.config import CompilationMode

    def with_modules(config):
        compilation = config.compilation_config
        compilation.mode = CompilationMode.VLLM_COMPILE if is_compiled else CompilationMode.NONE
        for name, layer in compilation.static_forward_context.items():
            module = compilation.static_forward_context[name] = torch.nn.Identity()
            module.get_attn_backend = layer.get_attn_backend

    engine = start("only recurrent", edit=with_modules)
    publisher = engine.workers[0].connector._worker.publisher
    with mock.patch.object(publisher, "layer_computed") as layer_computed:
        for module in engine.config.compilation_config.static_forward_context.values():
            module(None)
    assert layer_computed.call_args_list == [mock.call(0)] * (not is_compiled)
