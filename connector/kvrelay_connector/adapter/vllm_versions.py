"""The releases of vLLM that the connector knows, and all that differs between them.

0.33   connectors say whether they can follow sleep mode
0.34   connectors say how they reach the cache's memory; a prompt is an array, and no list
0.35   a KV cache group has a manager and a spec per layer, where it had one spec for both
0.36   connectors say whether their loads are ordered with the engine's own work
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import vllm

from kvrelay_connector.adapter.cache_kinds import KINDS, PAGES, Kind
from kvrelay_connector.adapter.untested import missing_names
from kvrelay_connector.adapter.vllm_surface import CONNECTOR
from kvrelay_connector.layout.groups import Group
from kvrelay_connector.transport.registry import TRANSPORTS
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError

logger = logging.getLogger("vllm.kvrelay")

OLDEST, NEWEST = (0, 32), (0, 36)
"""The first and the last release that are tested."""


def release_of(version: str) -> tuple[int, ...]:
    release = tuple(int(part) for part in version.split(".")[:2] if part.isdigit())
    if release < OLDEST:
        raise SetupError(f"kvrelay needs vLLM {_name(OLDEST)} or later, and this is {version}")
    return release


def refuse_if_lacking(missing: Iterable[str]) -> None:
    """Stop a release newer than any tested, if anything is `missing` from it.

    Pass a generator from `untested.py`, so that a tested release pays nothing for the search.
    """
    if RELEASE > NEWEST and (names := list(missing)):
        raise SetupError(
            f"vLLM {vllm.__version__} lacks what kvrelay uses: {'; '.join(names)}. "
            f"Upgrade kvrelay, or use vLLM {_name(OLDEST)} to {_name(NEWEST)}"
        )


def warn_if_untested() -> None:
    if RELEASE > NEWEST:
        logger.warning(
            "kvrelay is tested with vLLM up to %s. All that it uses is in vLLM %s, so it goes on. "
            "Run `kvrelay check` before you rely on it",
            _name(NEWEST),
            vllm.__version__,
        )


def _name(release: tuple[int, ...]) -> str:
    return ".".join(map(str, release))


RELEASE = release_of(vllm.__version__)
refuse_if_lacking(missing_names(CONNECTOR))


@dataclass(frozen=True, slots=True)
class CacheGroup:
    """One of vLLM's KV cache groups."""

    shape: Group
    specs: dict[str, Any]
    """By name, for the layers of this pipeline stage."""
    unsupported_features: list[str]
    """What makes it other than one of `cache_kinds.KINDS`, in the device's own memory."""


def cache_groups(config: Any, caches: Any) -> list[CacheGroup]:
    """The groups of a `KVCacheConfig`, in the same form for every release."""
    read = _from_manager if RELEASE >= (0, 35) else _from_spec
    ranks = config.parallel_config.decode_context_parallel_size
    return [read(group, ranks) for group in caches.kv_cache_groups]


def _from_manager(group: Any, ranks: int) -> CacheGroup:
    """Read a group of vLLM 0.35 or later, whose manager says what it keeps."""
    specs = dict(group.kv_cache_specs)
    unknown = {type(spec).__name__ for spec in specs.values()} - PAGES
    unknown |= _unknown_kinds([group.manager_cls])
    kind = _kind(group.manager_cls)
    ranks = ranks if group.dcp_sharded else 1
    shape = kind.group(group.block_size, group.manager_config.params, group.prefix_cacheable, ranks)
    return CacheGroup(shape, specs, [*sorted(unknown), *_unusual(group)])


def _from_spec(group: Any, ranks: int) -> CacheGroup:
    """Read a group of vLLM 0.34 or earlier, whose spec says what it keeps."""
    shared = group.kv_cache_spec
    # Layers of one kind and of unequal sizes share a spec that only lists theirs.
    own = getattr(shared, "kv_cache_specs", {})
    distinct = list(own.values()) or [shared]
    first, unknown = distinct[0], _unknown_kinds(map(type, distinct))
    ranks = ranks if shared.dcp_sharded else 1
    shape = _kind(type(first)).group(shared.block_size, first, first.prefix_cacheable, ranks)
    specs = {name: own.get(name, shared) for name in group.layer_names}
    return CacheGroup(shape, specs, [*sorted(unknown), *_unusual(group)])


def _kind(cls: type) -> Kind:
    """The kind of a manager's or a spec's class. Full attention stands in for an unknown one, so
    that its group can still be described, and then refused."""
    return KINDS.get(_kind_name(cls), KINDS["FullAttention"])


def _unknown_kinds(classes: Iterable[type]) -> set[str]:
    """The names of the classes that have no row in `KINDS`."""
    return {cls.__name__ for cls in classes if _kind_name(cls) not in KINDS}


def _kind_name(cls: type) -> str:
    return cls.__name__.removesuffix("Manager").removesuffix("Spec")


def _unusual(group: Any) -> list[str]:
    features = {
        "host-resident": group.host_resident,
        "untransferable": not group.enable_kv_transfer,
    }
    return [feature for feature, present in features.items() if present]


def chunk_alignment(caches: Any) -> int:
    """A step must cut a prompt at a multiple of this, as some recurrent kernels demand."""
    managers = (getattr(group, "manager_config", None) for group in caches.kv_cache_groups)
    params = (getattr(manager, "params", None) for manager in managers)
    return max((getattr(it, "prefill_chunk_alignment", 1) for it in params), default=1)


def token_list(token_ids: Iterable[int]) -> list[int]:
    return token_ids if isinstance(token_ids, list) else list(token_ids)


def blocks_to_be_written(offloading_scheduler: Any) -> set[int]:
    """The blocks that an `OffloadingConnector` takes the coming step to overwrite."""
    older = getattr(offloading_scheduler, "_current_batch_allocated_block_ids", None)
    blocks: set[int] = (
        offloading_scheduler._current_batch_write_candidate_block_ids if older is None else older
    )
    return blocks


class NewerHooks:
    """What only later releases ask of a connector's class."""

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        from vllm.config import kv_transfer

        access = vars(kv_transfer)["KVCacheAccess"]
        config = ConnectorConfig.parse(kv_transfer_config.kv_connector_extra_config)
        if not TRANSPORTS[config.transport].registers_memory:
            return access.IN_PROCESS
        # Within a host, UCX maps a peer's cache to read it over NVLink. Told so, vLLM allocates
        # the cache in a way that allows it. Not every release that asks has the second flag.
        return access.REGISTERS | getattr(access, "EXPORTS_FABRIC", access.REGISTERS)
