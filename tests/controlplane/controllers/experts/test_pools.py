"""Assigning an expert pool's shards and sending its maps, through the whole cluster logic."""

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Heartbeat, InstanceStatus
from kvrelay.v1.experts_pb2 import ExpertNeed, ExpertShard, FfnStatus
from kvrelay_controlplane.fleet.instance import Hold
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario

LAYERS = ["l0", "l1"]


class Story(Scenario):
    """A pool of two shards, unless a worker says otherwise."""

    def __init__(self):
        super().__init__()
        self._workers = {}

    def enter(self, name, role, status):
        register = m.register(name)
        register.role = role
        register.status.CopyFrom(status)
        self.hear(self.cluster.join(self.now, register))
        self.beating.append(name)

    def worker(self, name, holding=None, stages=2, slices=1, weights="w"):
        self._workers[name] = FfnStatus(
            model="m", fingerprint={"weights": weights}, stages=stages, slices=slices, address=name
        )
        self.enter(name, types.ROLE_FFN, self._status(name, holding))

    def loaded(self, *names):
        for name in names:
            self.say(name, self._status(name, self.shard(name)))

    def pool(self, count, **shape):
        names = [f"f{index}" for index in range(count)]
        for name in names:
            self.worker(name, **shape)
        self.loaded(*names)

    def engine(self, name, covered=False):
        status = m.status(name)
        need = ExpertNeed(fingerprint={"weights": "w"}, layers=LAYERS, covered=covered)
        status.expert_need.CopyFrom(need)
        self.enter(name, types.ROLE_DECODE, status)

    def shard(self, name):
        return self.sent("ffn_assignment", name)[-1].shard

    def map(self, name):
        return self.sent("expert_map", name)[-1]

    def callable(self, name):
        return [replica.id for replica in self.map(name).replicas]

    def _status(self, name, index):
        status = InstanceStatus(state=types.INSTANCE_STATE_STARTING, ffn=self._workers[name])
        if index is not None:
            stage, part = divmod(index, status.ffn.slices)
            layers = LAYERS if status.ffn.stages == 1 else [LAYERS[stage]]
            shard = ExpertShard(index=index, layers=layers, slice=part, slices=status.ffn.slices)
            status.ffn.shard.CopyFrom(shard)
            status.state, status.ffn.loaded = types.INSTANCE_STATE_READY, True
        return status


@pytest.fixture
def s():
    return Story()


def test_every_shard_gets_a_worker_before_any_gets_a_replica(s):
    s.pool(5)
    assert [s.shard(f"f{index}") for index in range(5)] == [0, 1, 0, 1, 0]
    (pool,) = s.cluster.view.expert_pools()
    assert [list(shard.ready) for shard in pool.shards] == [["f0", "f2", "f4"], ["f1", "f3"]]


@pytest.mark.parametrize(("stages", "slices", "missing"), [(2, 1, 1), (1, 2, 2)])
def test_an_engine_is_held_back_until_every_slice_of_every_layer_is_loaded(
    s, stages, slices, missing
):
    s.engine("d")
    s.pool(1, stages=stages, slices=slices)
    s.worker("late", stages=stages, slices=slices)
    assert f"no FFN worker is ready for {missing} of its 2 expert layers" in s.map("d").gap
    s.loaded("late")
    assert (s.map("d").gap, s.callable("d")) == ("", ["f0", "late"])


def test_a_worker_that_may_have_left_for_a_new_leader_leaves_no_gap(s):
    s.pool(2)
    s.engine("d")
    s.hear(s.cluster.withdraw(s.now, "f0"))
    assert (s.map("d").gap, s.callable("d")) == ("", ["f0", "f1"])


def test_a_worker_with_other_weights_is_never_offered(s):
    s.engine("d")
    s.pool(2, weights="other")
    assert s.callable("d") == []
    assert "f0 serves other experts: weights is other there and w here" in s.map("d").gap


@pytest.mark.parametrize(
    ("shape", "why"),
    [
        ({"stages": 1}, "the pool is cut into PP 2 x TP 1, and this worker into PP 1 x TP 1"),
        ({"stages": 0}, "a pool has 1 to 1024 shards, not PP 0 x TP 1"),
    ],
)
def test_a_worker_of_another_shape_is_told_why_it_has_no_shard(s, shape, why):
    s.pool(1)
    s.worker("odd", **shape)
    assert [told.refusal for told in s.sent("ffn_assignment", "odd")] == [why]


def test_a_pool_takes_a_new_shape_once_its_workers_have_gone(s):
    s.pool(1)
    s.worker("new", stages=1)
    s.leave("f0")
    assert s.sent("ffn_assignment", "new")[-1].HasField("shard")


@pytest.mark.parametrize("how", ["leaves", "freezes", "is evicted"])
def test_a_lost_replica_leaves_the_map_and_holds_nobody_back(s, how):
    s.pool(3)
    s.engine("d")
    if how == "is evicted":
        s.decide("f0", hold=Hold.EVICT)
    else:
        (s.leave if how == "leaves" else s.freeze)("f0")
    s.wait(5)
    assert (s.map("d").gap, s.callable("d")) == ("", ["f1", "f2"])


def test_a_newcomer_takes_the_shard_that_was_lost(s):
    s.pool(2)
    s.engine("d")
    s.leave("f1")
    assert "starting with l1" in s.map("d").gap
    s.worker("new")
    s.loaded("new")
    assert (s.shard("new"), s.map("d").gap) == (1, "")


def test_a_spare_replica_moves_to_a_shard_that_has_none(s):
    s.pool(3)
    s.engine("d")
    s.leave("f1")
    s.wait(3)
    assert s.callable("d") == ["f0", "f2"]
    s.wait(2)
    assert (s.shard("f2"), s.callable("d")) == (1, ["f0"])
    s.loaded("f2")
    assert (s.map("d").gap, s.callable("d")) == ("", ["f0", "f2"])


def test_a_worker_is_drained_once_the_engines_have_hung_up(s):
    s.pool(2, stages=1)
    s.engine("d")
    s.say("f0", Heartbeat(active_legs=1))
    s.decide("f0", hold=Hold.DRAIN)
    assert (s.instance_state("f0"), s.map("d").gap, s.callable("d")) == ("draining", "", ["f1"])
    s.say("f0", Heartbeat())
    assert s.instance_state("f0") == "drained"
    s.decide("f0")
    assert s.callable("d") == ["f0", "f1"]


def test_a_draining_last_replica_serves_until_the_running_requests_end(s):
    s.pool(1, stages=1)
    s.engine("d")
    s.beating.clear()
    s.say("f0", Heartbeat(active_legs=1))
    s.say("d", Heartbeat(active_legs=1))
    s.decide("f0", hold=Hold.DRAIN)
    s.wait(1.5)
    assert s.map("d").gap and s.callable("d") == ["f0"]
    s.say("d", Heartbeat())
    s.wait(1.5)
    assert s.callable("d") == []


def test_a_new_control_plane_disturbs_neither_maps_nor_shards(s):
    s.engine("d", covered=True)
    s.worker("f0", holding=1)
    s.worker("f2", holding=1)
    s.wait(1)
    assert s.sent("expert_map", "d") == []
    s.worker("f1", holding=0)
    s.wait(10)
    assert [told.gap for told in s.sent("expert_map", "d")] == [""]
    assert [s.shard(name) for name in ("f0", "f1", "f2")] == [1, 0, 1]


def test_a_refused_worker_that_rejoins_first_does_not_displace_the_loaded_ones(s):
    s.worker("odd", stages=2)
    s.worker("f0", holding=0, stages=1)
    s.worker("f1", holding=0, stages=1)
    s.engine("d")
    assert (s.map("d").gap, s.callable("d")) == ("", ["f0", "f1"])
    assert "the pool is cut into PP 1" in s.sent("ffn_assignment", "odd")[-1].refusal
    assert not any(told.refusal for told in s.sent("ffn_assignment", "f0"))


def test_a_map_from_before_is_not_trusted_for_ever(s):
    s.engine("d", covered=True)
    s.wait(5)
    assert s.map("d").gap


def test_workers_are_instances_but_get_no_requests(s):
    s.join("g")
    s.pool(2)
    assert s.cluster.view.instance("f0").role == types.ROLE_FFN
    assert (s.instance_state("f0"), s.cluster.view.instance("f0").model) == ("ready", "m")
    assert s.say("g", m.ask("r1")) == ["g: r1 refused (unavailable)"]


def test_a_pool_is_forgotten_with_its_last_member(s):
    s.pool(1)
    s.engine("d")
    s.leave("f0")
    s.leave("d")
    assert s.cluster.view.expert_pools() == []
