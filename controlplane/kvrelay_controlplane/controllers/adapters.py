"""The LoRA adapters that operators have loaded, and how far each engine has come with them."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import cluster_pb2 as cluster
from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.base.context import MAX_DETAIL, MAX_NAME, Context
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.registry import Registry

MAX_ADAPTERS = 512
_MAX_PATH_BYTES = 1024
_NAME = re.compile(r"[A-Za-z0-9._/:@-]{1,128}")


class InvalidAdapter(ValueError):
    """An adapter that cannot be stored. The message names the cause."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """`kvrelay.v1.Adapter`. It is kept in the store."""

    name: str
    path: str
    model: str
    revision: str

    def to_proto(self) -> types.Adapter:
        return types.Adapter(**asdict(self))


class Adapters:
    """Tells every sidecar the whole list. Each sidecar brings its own engine in line with that."""

    def __init__(self, context: Context, registry: Registry, stored: Iterable[Adapter]) -> None:
        self._context = context
        self._registry = registry
        self.by_name = {adapter.name: adapter for adapter in stored}

    def new_revision(self, asked: types.Adapter) -> Adapter:
        """Check what an operator asks for, and fill in the rest. This changes nothing."""
        if not _NAME.fullmatch(asked.name):
            raise InvalidAdapter("a name has 1 to 128 letters, digits and any of ._-/:@")
        if not asked.path.startswith("/") or len(asked.path.encode()) > _MAX_PATH_BYTES:
            raise InvalidAdapter(
                f"the path must be absolute, of at most {_MAX_PATH_BYTES} bytes, and name a folder "
                "on every engine's host: download an adapter from a hub first"
            )
        if asked.name not in self.by_name and len(self.by_name) >= MAX_ADAPTERS:
            raise InvalidAdapter(f"the cluster has {MAX_ADAPTERS} adapters: unload one first")
        adapter = Adapter(asked.name, asked.path, asked.model[:MAX_NAME], self._context.new_id())
        models = sorted({i.model for i in self._registry if i.models})
        if adapter.model and (self._registry.serving(adapter.model) or not models):
            return adapter
        if not adapter.model and len(models) == 1:
            return replace(adapter, model=models[0])
        raise InvalidAdapter(f"name its model, of those served: {', '.join(models) or 'none yet'}")

    def replace_all(self, adapters: Iterable[Adapter]) -> None:
        self.by_name = {adapter.name: adapter for adapter in adapters}
        listeners = tuple(i.id for i in self._registry if i.status.loads_adapters)
        self._context.broadcast(listeners, self._message())

    def tell(self, instance: Instance) -> None:
        if instance.status.loads_adapters:
            self._context.send(instance.id, self._message())

    def status(self, adapter: Adapter) -> admin.AdapterStatus:
        status = admin.AdapterStatus(adapter=adapter.to_proto())
        running = (i for i in self._registry.serving(adapter.model) if i.working_incarnation)
        for instance in sorted(running, key=lambda instance: instance.id):
            if any(model.revision == adapter.revision for model in instance.models):
                status.loaded.append(instance.id)
            elif not instance.status.loads_adapters:
                status.failed[instance.id] = "its sidecar is too old to load adapters"
            elif problem := instance.status.adapter_problems.get(adapter.revision):
                status.failed[instance.id] = problem[:MAX_DETAIL]
            else:
                status.loading.append(instance.id)
        return status

    def _message(self) -> cluster.JoinResponse:
        adapters = [self.by_name[name].to_proto() for name in sorted(self.by_name)]
        return cluster.JoinResponse(adapters=cluster.Adapters(adapters=adapters))
