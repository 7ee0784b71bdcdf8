"""Has the engine serve the LoRA adapters that the control plane lists for its model.

vLLM's prefix cache knows an adapter by its name and its path, so new weights in the same folder
would meet the KV of the old. Therefore the engine gets each revision through a link of its own.
"""

import asyncio
import logging
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NoReturn

import msgspec

from kvrelay.v1.cluster_pb2 import InstanceStatus
from kvrelay.v1.types_pb2 import Adapter
from kvrelay_sidecar.api.calls import InstanceLost
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.status import Instance

log = logging.getLogger(__name__)

LOAD_SECONDS = 100.0
_TEST_NAME = "kvrelay trial"
"""New weights are first loaded under this name. No adapter has it, since none has a space."""
_NOT_ALLOWED = (
    "its engine loads no adapters while it runs. That needs --enable-lora and one API server, "
    "and on an attached engine VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
)


class Adapters:
    """Loads and unloads adapters until the engine has those that are wanted of it."""

    def __init__(self, instance: Instance, engine: EngineClient, links: Path) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Is called when the engine's list of models has changed."""
        self._instance = instance
        self._engine = engine
        self._links = links
        self._wanted: list[Adapter] = []
        self._news = asyncio.Event()
        self._syncing = asyncio.Lock()
        self._names: set[str] = set()
        """Those under which the engine serves its own model. Empty until it has been prepared."""
        self._loaded: dict[str, Adapter] = {}
        self._problems: dict[str, str] = {}
        """By revision. Each is tried once in each run of the engine."""

    def want(self, adapters: Iterable[Adapter]) -> None:
        self._wanted = list(adapters)
        self._news.set()

    async def prepare(self, model_names: Iterable[str]) -> None:
        """Load all wanted adapters into an engine that has just started."""
        async with self._syncing:
            self._names, self._loaded, self._problems = set(model_names), {}, {}
            await self._sync()

    async def follow(self) -> NoReturn:
        while True:
            await self._news.wait()
            self._news.clear()
            async with self._syncing:
                await self._sync()

    def amend(self, status: InstanceStatus) -> None:
        """Show each adapter's revision and problem, and its own folder in place of the link."""
        status.loads_adapters = True
        status.adapter_problems.update(self._problems)
        for model in status.models:
            if adapter := self._loaded.get(model.name):
                card = msgspec.json.decode(model.card_json) | {"root": adapter.path}
                model.revision = adapter.revision
                model.card_json = msgspec.json.encode(card).decode()

    async def _sync(self) -> None:
        wanted = {it.name: it for it in self._wanted if it.model in self._names}
        revisions = {it.revision for it in wanted.values()}
        self._problems = {key: why for key, why in self._problems.items() if key in revisions}
        for name in sorted(self._loaded.keys() | wanted.keys()):
            old, new = self._loaded.get(name), wanted.get(name)
            if old != new and not (new and new.revision in self._problems):
                await self._change(name, new)
                self.on_change()
        self._instance.review()

    async def _change(self, name: str, new: Adapter | None) -> None:
        """vLLM can also load in place, but that changes the weights under running requests. So an
        adapter is replaced by unloading it, and only once the new one is known to load."""
        if new is None:
            await self._unload(name)
            return
        if name in self._loaded or any(model.name == name for model in self._instance.models):
            async with self._engine.holding_back(name):
                if not (problem := await self._load(_TEST_NAME, new)):
                    await self._unload(_TEST_NAME)
                    await self._unload(name)
                    problem = await self._load(name, new)
        else:
            await self._unload(name)  # An attached engine may have it from an earlier sidecar.
            problem = await self._load(name, new)
        if problem:
            log.error("cannot load the adapter %s: %s", name, problem)
            self._problems[new.revision] = problem
        else:
            self._loaded[name] = new

    async def _unload(self, name: str) -> None:
        await self._post("/v1/unload_lora_adapter", lora_name=name)
        self._loaded.pop(name, None)

    async def _load(self, name: str, adapter: Adapter) -> str:
        """Returns why the engine could not, or "" if it has."""
        link = self._links / f"adapter-{adapter.revision.encode().hex()}"
        try:
            await asyncio.to_thread(os.listdir, adapter.path)
            if not link.is_symlink():
                link.symlink_to(adapter.path)
        except (OSError, ValueError) as error:
            return f"its host cannot read the folder: {error}"
        problem = await self._post("/v1/load_lora_adapter", lora_name=name, lora_path=str(link))
        return problem.replace(str(link), adapter.path).replace(_TEST_NAME, adapter.name)

    async def _post(self, path: str, **body: str) -> str:
        """Returns why the call failed, or "" if it succeeded."""
        try:
            async with asyncio.timeout(LOAD_SECONDS):
                answer = await self._engine.post(path, body)
        except (InstanceLost, TimeoutError) as error:
            return f"its engine did not answer: {str(error) or 'it took too long'}"
        if answer.status == 200:
            return ""
        try:
            return str(msgspec.json.decode(answer.body)["error"]["message"])[:1000]
        except (ValueError, KeyError, TypeError):
            return _NOT_ALLOWED
