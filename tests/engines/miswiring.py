"""Makes a decode engine put the KV that it pulls in the wrong place, whenever a test says so.

Each end takes its checksum through its own map of its cache. So with a wrong map at one end the
checksums agree, and only the model's answer shows the fault.

An engine that is started with `ENGINE_ARGS` and `engine_env` imports this module in its workers.
"""

import contextlib
import dataclasses
import itertools
import json
import os
from pathlib import Path

ENGINE_ARGS = ["--worker-extension-cls", f"{__name__}.Extension"]
_SWITCH = "KVRELAY_TEST_MISWIRING"


def engine_env(folder):
    root = str(Path(__file__).parents[2])
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), root]))
    return {_SWITCH: str(folder / "miswiring.json"), "PYTHONPATH": path}


@contextlib.contextmanager
def miswired(folder, *, layers=(), heads_of=()):
    """Swap two `layers`, or the first two KV heads in each of the layers `heads_of`."""
    switch = Path(engine_env(folder)[_SWITCH])
    switch.write_text(json.dumps({"layers": list(layers), "heads_of": list(heads_of)}))
    try:
        yield
    finally:
        switch.unlink()


class Extension:
    """What vLLM mixes into its worker. Only the import matters."""


def _install(switch):
    from kvrelay.v1.types_pb2 import Slice
    from kvrelay_connector.layout.ranges import CacheMap, Ranges

    locate = CacheMap.locate

    def with_heads_swapped(cache, selection, layer):
        (piece,) = (piece for piece in selection.slices if layer in piece.layers)
        heads = []
        for head in range(piece.first_head, piece.first_head + piece.heads):
            one = Slice.FromString(piece.SerializeToString())
            one.first_head, one.heads, one.layers[:] = {0: 1, 1: 0}.get(head, head), 1, [layer]
            heads += locate(cache, dataclasses.replace(selection, slices=[one]))
        starts = itertools.chain(*zip(*(head.ranges.starts for head in heads), strict=True))
        return dataclasses.replace(heads[0], ranges=Ranges(list(starts), heads[0].ranges.length))

    def locate_wrongly(cache, selection):
        located = locate(cache, selection)
        if not (located and switch.exists()):
            return located
        fault, right = json.loads(switch.read_text()), {each.layer: each for each in located}
        wrong = {n: with_heads_swapped(cache, selection, n) for n in fault["heads_of"]}
        wrong |= {a: right[b] for a, b in zip(fault["layers"], fault["layers"][::-1], strict=True)}
        return [wrong.get(each.layer, each) for each in located]

    CacheMap.locate = locate_wrongly


if _SWITCH in os.environ:
    _install(Path(os.environ[_SWITCH]))
