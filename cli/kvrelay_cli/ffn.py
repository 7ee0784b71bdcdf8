"""`kvrelay ffn`: run one FFN worker."""

import os
from importlib.util import find_spec
from typing import Annotated

import typer

from kvrelay_cli import options
from kvrelay_cli.options import option
from kvrelay_core.address import Address, advertised
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.errors import SetupError
from kvrelay_core.parallelism import Parallelism
from kvrelay_core.telemetry import LogFormat, set_up_logging
from kvrelay_sidecar.config import DEFAULT_DRAIN_TIMEOUT


def ffn(
    model: Annotated[
        str,
        typer.Argument(envvar="KVRELAY_MODEL", help="A name on the model hub, or a folder."),
    ],
    vllm_args: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- VLLM_ARGS]",
            help="As for the engines. The pipeline-, tensor- and data-parallel sizes describe "
            "the pool: its runs of layers, its slices of each expert, and its replicas.",
        ),
    ] = None,
    control: options.ControlPlanes = options.DEFAULT_CONTROL,
    instance_id: options.InstanceId = "",
    listen: Annotated[
        str, option("listen", "Where attention engines call. Port 0: any free.", "HOST:PORT")
    ] = "127.0.0.1:0",
    advertise: Annotated[
        str,
        option(
            "advertise",
            "The host that others use. Default: the bound host, or for a wildcard its address.",
            "HOST",
        ),
    ] = "",
    http: Annotated[
        str,
        option(
            "http",
            "For /metrics and /health. Default: any free port on --listen's host.",
            "HOST:PORT",
        ),
    ] = "",
    ranks: Annotated[
        int | None,
        option("ranks", "The pool's workers, which must equal DP x TP x PP.", "N", min=1),
    ] = None,
    drain_timeout: options.DrainTimeout = DEFAULT_DRAIN_TIMEOUT,
    insecure: options.Insecure = False,
    log_format: options.Logs = LogFormat.TEXT,
) -> None:
    """Serve a share of a model's experts to the engines that have --remote-experts.

    SIGTERM drains first. SIGINT, or a second SIGTERM, stops at once.
    """
    if model.startswith("-"):  # MODEL was left out, so this is vLLM's first argument.
        model, vllm_args = os.environ.get("KVRELAY_MODEL", ""), [model, *(vllm_args or ())]
        if not model:
            raise SetupError("give the MODEL before --, or set KVRELAY_MODEL")
    sizes = Parallelism.of(vllm_args or [])
    sizes.check(ranks, "ffn")
    if find_spec("vllm") is None:
        raise SetupError("an FFN worker runs vLLM's kernels: install kvrelay's vllm extra")
    from kvrelay_experts.worker.process import WorkerConfig, run

    planes = options.addresses(control)
    calls = Address.parse(listen)
    config = WorkerConfig(
        model=model,
        vllm_args=tuple(vllm_args or ()),
        stages=sizes.pp,
        slices=sizes.tp,
        instance_id=instance_id,
        control=planes,
        listen=calls,
        http=Address.parse(http) if http else Address(calls.host, 0),
        advertise=advertised(calls, advertise, towards=planes).host,
        drain_timeout=drain_timeout,
        insecure=insecure,
        credentials=ClusterCredentials.from_env(),
    )
    set_up_logging(log_format)
    run(config)
