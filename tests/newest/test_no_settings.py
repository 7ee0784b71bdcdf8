"""In `.venv-newest`, the commands that a user types first need no option and no variable."""

import pytest

from tests.cli.processes import disaggregate, up
from tests.engines.models import tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.matrix]


def test_kvrelay_up_disaggregates(tmp_path):
    model = tiny_model()
    with up(tmp_path, "--model", model) as (cluster, addresses):
        cluster.wait_for(lambda: "Serving at" in cluster.output)
        disaggregate(addresses.clients, addresses.control, model)
