from types import SimpleNamespace

from kvrelay.v1.cluster_pb2 import Model
from kvrelay.v1.types_pb2 import INSTANCE_STATE_READY, INSTANCE_STATE_SILENT, Engine
from kvrelay_sidecar.engine.status import Instance


def test_a_sidecar_does_not_blame_its_engine_for_its_own_pause(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("kvrelay_sidecar.engine.status.time", clock)
    instance = Instance()
    instance.connector_attached(Engine(incarnation="life"))
    instance.serving([Model(name="model")])

    def state_at(now):
        clock.now = now
        instance.review()
        return instance.status.state

    states = [state_at(now) for now in (60, 61, 62, 63, 64)]
    assert states == [INSTANCE_STATE_READY] * 4 + [INSTANCE_STATE_SILENT]
    assert state_at(120) == INSTANCE_STATE_SILENT
