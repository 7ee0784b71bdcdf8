"""Asks the engine how it is, and what it serves."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

import msgspec

from kvrelay.v1.cluster_pb2 import Model
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_sidecar.api.calls import InstanceLost
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.status import Instance

_STARTING_INTERVAL = 0.25
_MODELS_INTERVAL = 5.0


class _Cards(msgspec.Struct):
    data: list[dict[str, object]]


class Monitor:
    def __init__(
        self, instance: Instance, engine: EngineClient, needs: ConnectorConfig | None
    ) -> None:
        """`needs` is what an engine that we did not start must be given."""
        self._instance = instance
        self._engine = engine
        self._no_connector = "the engine answers, but no connector has attached"
        if needs:
            self._no_connector += (
                f". Start it with --kv-transfer-config '{needs.kv_transfer_config()}', "
                "and with the cluster's token if there is one"
            )
        self._models_read = 0.0

    async def probe(self) -> NoReturn:
        instance = self._instance
        while True:
            # No answer changes nothing here: `notice_silence` decides when it has been too long.
            with suppress(InstanceLost, TimeoutError):
                async with asyncio.timeout(instance.timings.silence_timeout):
                    await self._check()
            nearly_up = instance.engine and not instance.is_up
            # Probes are most of an idle instance's cost, and no request waits on their answer.
            interval = instance.timings.heartbeat_interval * (1 if self._engine.active_legs else 2)
            await instance.sleep(_STARTING_INTERVAL if nearly_up else interval)

    async def notice_silence(self) -> NoReturn:
        instance = self._instance
        while True:
            left = instance.seconds_until_silent()
            interval = instance.timings.heartbeat_interval
            await instance.sleep(min(left, interval) if left > 0 else interval)
            instance.review()

    async def _check(self) -> None:
        instance = self._instance
        attached = instance.engine
        health = await self._engine.get("/health")
        due = not instance.is_up or time.monotonic() - self._models_read > _MODELS_INTERVAL
        listing = await self._engine.get("/v1/models") if attached and due else None
        if instance.engine is not attached:
            return
        if health.status != 200:
            instance.not_serving(f"the engine's /health answers {health.status}")
        elif not attached:
            instance.not_serving(self._no_connector)
        elif listing is None:
            instance.serving(None)
        elif models := _models(listing.body):
            self._models_read = time.monotonic()
            known = instance.status.models
            instance.serving(known if _essence(models) == _essence(known) else models)
        else:
            hint = ": set VLLM_API_KEY to its key" if listing.status == 401 else ""
            instance.not_serving(f"the engine's /v1/models lists nothing ({listing.status}){hint}")


def _essence(models: Sequence[Model]) -> list[dict[str, object]]:
    """The cards without what vLLM stamps anew on each call, which is no news for the cluster."""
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
