"""A prefill engine with a shard on each of two hosts, read over NIXL from a third."""

import re

import pytest

from tests.engines.matrix.spanning import spanning
from tests.engines.matrix.spread import KV_PORT
from tests.engines.models import tiny_args, tiny_model
from tests.engines.pair import Pair

pytestmark = [pytest.mark.engine, pytest.mark.matrix, pytest.mark.every_release]

NIXL = ["--transport", "nixl", "--insecure"]


def test_each_shard_is_read_from_its_own_host(tmp_path):
    with spanning(tmp_path, tiny_model(), "prefill-1") as (fleet, plain):
        fleet.env["UCX_TLS"] = "tcp"  # Namespaces could share memory, which hosts cannot.
        fleet.span("prefill", tiny_model(), [*tiny_args(), "-tp", 2], NIXL)
        fleet.serve("decode", tiny_model(), tiny_args(), NIXL)
        plain.wait_ready()
        fleet.wait_ready()
        pulled = sum(transfer.bytes_pulled for transfer in Pair(fleet, plain).assert_equal())

        # kvrelay's own TCP would have sent the KV from the KV port, and UCX uses others.
        others = f"dst {fleet.network['decode'].address} and sport != :{KV_PORT}"
        sockets = fleet.network["prefill-1"].run(f"ss -Htni {others}")
        assert sum(map(int, re.findall(r"bytes_sent:(\d+)", sockets))) >= pulled / 2
