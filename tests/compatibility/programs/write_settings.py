"""Print the JSON that the released sidecar hands to an engine, with every field set."""

import json

from kvrelay_core.engine_config import ConnectorConfig, PrefixKeys, Ticket
from kvrelay_core.experts_config import ExpertsConfig, Split

connector = ConnectorConfig("unix:/a", "127.0.0.2:1", "127.0.0.3:2", True, "nixl", "decode")
settings = {
    "connector": json.loads(connector.kv_transfer_config()),
    "experts": ExpertsConfig("unix:/a", 2, Split.TOKEN, 3.0, 4.0).to_json(),
    "ticket": Ticket("prefill", "transfer", "lease", "token").to_params(),
    "prefix": PrefixKeys([1, 2], [16, 32], 40).to_params(),
}
print(json.dumps(settings))
