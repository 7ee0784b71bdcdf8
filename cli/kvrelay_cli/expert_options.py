"""The options that make an engine leave its experts to FFN workers."""

from typing import Annotated

from kvrelay_cli.options import duration_option, option
from kvrelay_core.errors import SetupError
from kvrelay_core.experts_config import MAX_MICRO_BATCHES, ExpertsConfig, Split

DEFAULTS = ExpertsConfig()

RemoteExperts = Annotated[
    bool, option("remote-experts", "Load no experts, and call a pool of FFN workers for them.")
]
MicroBatches = Annotated[
    int,
    option(
        "micro-batches",
        "With remote experts: the calls that a batch is cut into, in flight together.",
        "N",
        min=1,
        max=MAX_MICRO_BATCHES,
    ),
]
SplitBy = Annotated[Split, option("split-by", "Where a batch may be cut into micro-batches.")]
FfnTimeout = Annotated[
    float,
    duration_option("ffn-timeout", "A call moves to a replica after this much silence."),
]
FfnDeadline = Annotated[
    float,
    duration_option("ffn-deadline", "Requests fail when no FFN worker answers for this long."),
]


def experts_config(
    remote: bool, micro_batches: int, split_by: Split, timeout: float, deadline: float
) -> ExpertsConfig | None:
    if not 0.1 <= timeout < deadline <= 3600:
        raise SetupError(
            f"--ffn-timeout ({timeout:g}) must be less than --ffn-deadline ({deadline:g}), "
            "and both from 0.1 to 3600 seconds"
        )
    config = ExpertsConfig(
        micro_batches=micro_batches, split_by=split_by, timeout=timeout, deadline=deadline
    )
    return config if remote else None
