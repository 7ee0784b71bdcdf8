"""The command line of `kvrelay up`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from kvrelay.v1.types_pb2 import Overlap
from kvrelay_cli.admin import choice_of
from kvrelay_cli.expert_options import MicroBatches, SplitBy
from kvrelay_cli.options import option
from kvrelay_cli.up import local_cluster
from kvrelay_cli.up.plan import Options
from kvrelay_cli.up.pool import pool_options
from kvrelay_core.engine_config import Transport
from kvrelay_core.experts_config import Split
from kvrelay_core.names import word, words

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_INSTANCES = 64


def up(
    vllm_args: Annotated[
        list[str] | None,
        typer.Argument(metavar="VLLM_ARGS", help="After --, arguments for every engine."),
    ] = None,
    model: Annotated[str, option("model", "A name on the model hub, or a folder.")] = DEFAULT_MODEL,
    prefill: Annotated[int, option("prefill", "Prefill instances.", min=0, max=MAX_INSTANCES)] = 1,
    decode: Annotated[int, option("decode", "Decode instances.", min=1, max=MAX_INSTANCES)] = 1,
    ffn: Annotated[
        int,
        option(
            "ffn",
            "FFN workers, which hold a mixture-of-experts model's experts for every engine.",
            min=0,
            max=MAX_INSTANCES,
        ),
    ] = 0,
    port: Annotated[int, option("port", "For clients. 0: any free.", min=0, max=65535)] = 8000,
    control_port: Annotated[
        int, option("control-port", "For operators. 0: any free.", min=0, max=65535)
    ] = 7070,
    transport: Annotated[Transport, option("transport", "What carries KV.")] = "tcp",
    overlap: Annotated[
        Overlap.ValueType | None,
        option("overlap", "How early pulls start.", **choice_of(words(Overlap.DESCRIPTOR))),
    ] = None,
    min_remote_tokens: Annotated[
        int | None, option("min-remote-tokens", "Shorter prompts run on one engine.", min=0)
    ] = None,
    state_dir: Annotated[
        Path | None,
        option(
            "state-dir",
            "For logs and the store. By default a temporary folder, kept after a failure.",
        ),
    ] = None,
    prefill_args: Annotated[str, option("prefill-args", "Arguments for prefill engines.")] = "",
    decode_args: Annotated[str, option("decode-args", "Arguments for decode engines.")] = "",
    ffn_args: Annotated[str, option("ffn-args", "Arguments for FFN workers.")] = "",
    micro_batches: MicroBatches = 1,
    split_by: SplitBy = Split.REQUEST,
) -> None:
    """Run a whole cluster on this host, until Ctrl-C."""
    shared = vllm_args or []
    options = Options(
        model=model,
        prefill=prefill,
        decode=decode,
        port=port,
        control_port=control_port,
        transport=transport,
        overlap=word(Overlap.DESCRIPTOR, overlap) if overlap else None,
        min_remote_tokens=min_remote_tokens,
        prefill_args=(*shared, *_split("--prefill-args", prefill_args)),
        decode_args=(*shared, *_split("--decode-args", decode_args)),
        pool=pool_options(ffn, shared, _split("--ffn-args", ffn_args), micro_batches, split_by),
    )
    local_cluster.run(options, state_dir)


def _split(option: str, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from error
