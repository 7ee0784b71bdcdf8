"""Polls the engine's health and its list of models."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

import msgspec

from kvrelay.v1.cluster_pb2 import Model
from kvrelay.v1.types_pb2 import Engine
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.replay import MIDDLEWARE
from kvrelay_sidecar.api.calls import InstanceLost, Unavailable
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.status import Instance

_STARTING_INTERVAL = 0.25
_MODELS_INTERVAL = 5.0


class _Cards(msgspec.Struct):
    data: list[dict[str, object]]


class Monitor:
    """Keeps one instance's status in step with what its engine answers."""

    def __init__(
        self,
        instance: Instance,
        engine: EngineClient,
        connector_config: ConnectorConfig | None,
        prepare: Callable[[Engine, list[str]], Awaitable[None]],
        *,
        has_connector: bool = True,
    ) -> None:
        """`connector_config` is given for an engine that the sidecar did not start, so that the
        status can tell the operator how to start it.

        `prepare` is given each new engine and the names of its models, before that is ready.
        """
        self._prepare = prepare
        self._prepared = ""
        """The incarnation for which that was last called."""
        self._has_connector = has_connector
        self._instance = instance
        self._engine = engine
        self._no_connector = "the engine answers, but no connector has attached"
        if connector_config:
            self._no_connector += (
                f". Start it with --kv-transfer-config '{connector_config.kv_transfer_config()}', "
                f"--middleware {MIDDLEWARE}, and the cluster's token if there is one"
            )
        self._models_read = 0.0

    async def probe(self) -> NoReturn:
        instance = self._instance
        while True:
            # A failed probe changes nothing. `notice_silence` decides when too many have failed.
            unprepared = None
            try:
                async with asyncio.timeout(instance.timings.silence_timeout):
                    unprepared = await self._check()
            except (InstanceLost, TimeoutError) as error:
                if isinstance(error, Unavailable) and not self._has_connector:
                    instance.connector_detached()  # Nothing else shows that an attached one ended.
            if unprepared:
                await self._prepare(*unprepared)
                continue
            nearly_up = instance.engine and not instance.is_up
            # Probes are most of an idle instance's cost, and no request waits on their answer.
            interval = instance.timings.heartbeat_interval * (1 if self._engine.active_legs else 2)
            await instance.sleep(_STARTING_INTERVAL if nearly_up else interval)

    async def notice_silence(self) -> NoReturn:
        """Have the instance review its status when its engine's silence would time out."""
        instance = self._instance
        while True:
            left = instance.seconds_until_silent()
            interval = instance.timings.heartbeat_interval
            await instance.sleep(min(left, interval) if left > 0 else interval)
            instance.review()

    def read_models_soon(self) -> None:
        self._models_read = 0.0
        self._instance.wake_sleepers()

    async def _check(self) -> tuple[Engine, list[str]] | None:
        """Returns the arguments of `prepare`, if only that keeps the engine from being ready."""
        instance = self._instance
        attached = instance.engine
        health = await self._engine.get("/health")
        due = not instance.is_up or time.monotonic() - self._models_read > _MODELS_INTERVAL
        listing = await self._engine.get("/v1/models") if attached and due else None
        if instance.engine is not attached:
            return None
        if health.status == 200 and not self._has_connector:
            instance.connector_heard(0.0)
        if health.status != 200:
            instance.not_serving(f"the engine's /health answers {health.status}")
        elif not (attached or self._has_connector):
            instance.connector_attached(_without_connector())
        elif not attached:
            instance.not_serving(self._no_connector)
        elif listing is None:
            instance.serving(None)
        elif models := _models(listing.body):
            if self._prepared != attached.incarnation:
                self._prepared = attached.incarnation
                instance.not_serving("the engine is being timed, and given its adapters")
                return attached, [model.name for model in models]
            self._models_read = time.monotonic()
            is_same = _comparable(models) == _comparable(instance.models)
            instance.serving(instance.models if is_same else models)
        else:
            hint = ": set VLLM_API_KEY to its key" if listing.status == 401 else ""
            instance.not_serving(f"the engine's /v1/models lists nothing ({listing.status}){hint}")
        return None


def _without_connector() -> Engine:
    """The description of an engine that has no connector to give one.

    It has no transport, so it is never paired, and a pool that any number of prompts fit in.
    """
    return Engine(incarnation=secrets.token_hex(8), block_size=1024, total_blocks=1 << 20)


def _comparable(models: Sequence[Model]) -> list[dict[str, object]]:
    """The model cards without the fields that vLLM generates anew for each call."""
    stamps = dict.fromkeys(("created", "permission"))
    return [msgspec.json.decode(model.card_json) | stamps for model in models]


def _models(listing: bytes) -> list[Model]:
    try:
        cards = msgspec.json.decode(listing, type=_Cards).data
    except msgspec.DecodeError:
        return []
    return [
        Model(name=str(card.get("id")), card_json=msgspec.json.encode(card).decode())
        for card in cards
    ]
