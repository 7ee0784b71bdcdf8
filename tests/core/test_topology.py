import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay_core.topology import mismatch

PACKED = {"packing": types.PACKING_HEAD}
WINDOW = {"retention": types.RETENTION_WINDOW, "window": 256}
STATE = {"retention": types.RETENTION_STATE, "packing": types.PACKING_RANK, "rows": 1}

WHOLE_STATE = STATE | {"heads": 1, "sharding": {"heads": 1, "packing": types.PACKING_RANK}}


def cut_state(tp, size=512):
    """A state whose sections are known."""
    sharding = {"heads": tp, "packing": types.PACKING_RANK, "sections": [{"size": size}]}
    return STATE | {"tp": tp, "heads": tp, "row_size": size // tp, "sharding": sharding}


def cautious(tp):
    """Four heads that can be cut by token, which a released connector does not know."""
    return {"tp": tp, "heads": tp, "packing": types.PACKING_RANK}


FINER = {"sharding": {"heads": 4, "packing": types.PACKING_TOKEN}}


def engine(tp=1, stages=(4,), block=16, kernel=None, dtype="float16", names="a", **page):
    kernel = kernel or block
    plain = {"retention": types.RETENTION_FULL, "packing": types.PACKING_TOKEN, "heads": 8}
    sizes = {"block_size": block, "kernel_block_size": kernel, "rows": kernel, "row_size": 512}
    topology = types.Topology(
        block_size=block,
        tp_size=tp,
        stage_layers=stages,
        formats=[plain | sizes | page],
        layers=[0] * sum(stages),
        names_digest=names,
    )
    fingerprint = {
        "dtype": dtype,
        "tensor_parallel_size": str(tp),
        "block_size": str(block),
        "block_shape": str((8 // tp, kernel)),
        "layers": str(stages[0]),
        "layout": "LBNHC" if page.get("heads_interleaved") else "LBHNC",
    }
    return types.Engine(topology=topology, fingerprint=fingerprint)


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        (engine(tp=4), engine()),
        (engine(), engine(tp=16)),
        (engine(stages=(1, 3)), engine()),
        (engine(block=16), engine(block=48, heads_interleaved=True)),
        (engine(tp=2, block=64, kernel=32, **PACKED), engine(block=32, **PACKED)),
        (engine(tp=2, **WINDOW), engine(kernel=8, **WINDOW)),
        (engine(tp=2, stages=(2, 2), **STATE), engine(tp=2, **STATE)),
        (engine(**cut_state(8)), engine(block=4096, **cut_state(1))),
        (engine(**WHOLE_STATE), engine(block=4096, **WHOLE_STATE)),
        (engine(**cut_state(2)), engine(tp=2, heads=2, row_size=256, **STATE)),
        (engine(**cautious(2), **FINER), engine(**cautious(8), **FINER)),
        (engine(**cautious(8)), engine(**cautious(8), **FINER)),
    ],
)
def test_engines_that_fit(prefill, decode):
    assert mismatch(prefill, decode) == ""


@pytest.mark.parametrize(
    ("prefill", "decode", "field", "values"),
    [
        (engine(tp=2), engine(dtype="float32"), "dtype", ("float16", "float32")),
        (engine(**WHOLE_STATE), engine(**WHOLE_STATE | {"rows": 8}), "rows_per_block", (1, 8)),
        (engine(block=128, **PACKED), engine(block=64, **PACKED), "block_size", (128, 64)),
        (engine(kernel=8, **PACKED), engine(**PACKED), "kernel_block_size", (8, 16)),
        (engine(**PACKED), engine(heads_interleaved=True, **PACKED), "layout", ("HNC", "NHC")),
        (engine(**WINDOW), engine(block=32, **WINDOW), "block_size", (16, 32)),
        (engine(**WINDOW), engine(), "retention", ("window", "full")),
        (engine(tp=2, heads=2, **STATE), engine(heads=1, **STATE), "tensor_parallel_size", (2, 1)),
        (engine(**cut_state(2)), engine(heads=1, **STATE), "tensor_parallel_size", (2, 1)),
        (engine(**WHOLE_STATE), engine(block=64, heads=1, **STATE), "block_size", (16, 64)),
        (engine(**cautious(2), **FINER), engine(**cautious(8)), "tensor_parallel_size", (2, 8)),
        (
            engine(**cut_state(2)),
            engine(**cut_state(1, 8)),
            "state_sections",
            ([(512, 0)], [(8, 0)]),
        ),
        (engine(), engine(**PACKED), "kv_packing", ("token", "head")),
        (engine(), engine(heads=4), "kv_heads", (8, 4)),
        (engine(), engine(row_size=256), "row_size", (512, 256)),
        (engine(), engine(group=1), "kv_cache_group", (0, 1)),
        (engine(), engine(stages=(5,)), "layers", (4, 5)),
        (engine(), engine(names="b"), "layer_names", ("a", "b")),
        (types.Engine(fingerprint=engine().fingerprint), engine(), "layers", (0, 4)),
    ],
)
def test_engines_that_do_not(prefill, decode, field, values):
    expected = "{} differs: {} for prefill, {} for decode".format(field, *values)
    assert mismatch(prefill, decode).startswith(expected)


def test_the_sharding_changes_no_fingerprint():
    earlier = engine(tp=2, heads=2, row_size=256, **STATE)
    assert engine(**cut_state(2)).fingerprint == earlier.fingerprint


@pytest.mark.parametrize(("other", "pairs"), [("fp8_e4m3", True), ("fp8_e5m2", False)])
def test_fp8_is_another_name_for_fp8_e4m3(other, pairs):
    prefill, decode = engine(), engine()
    prefill.fingerprint["kv_cache_dtype"], decode.fingerprint["kv_cache_dtype"] = "fp8", other
    assert (mismatch(prefill, decode) == mismatch(decode, prefill) == "") == pairs


def test_only_prefill_can_have_stages():
    staged = engine(stages=(2, 2))
    assert "pipeline_parallel_size is 2 for prefill and 2 for decode" in mismatch(staged, staged)


def test_the_digest_that_a_released_connector_adds_does_not_part_it_from_a_later_one():
    released, today = engine(**WINDOW), engine(**WINDOW)
    released.fingerprint["topology"] = "0123456789abcdef"
    assert mismatch(released, today) == mismatch(today, released) == ""


def test_media_settings_part_only_engines_that_both_have_them():
    released, ours, other = engine(), engine(), engine()
    ours.fingerprint["media"], other.fingerprint["media"] = "a", "b"
    assert mismatch(released, ours) == mismatch(ours, released) == ""
    assert mismatch(ours, other) == "media differs: a for prefill, b for decode"
