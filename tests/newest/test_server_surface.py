"""Every route and server flag of the newest vLLM works here, or is refused by name.

If a release adds one, decide which, and list it in the sidecar's routes.py or flags.py, or below.
"""

import re
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

from kvrelay_sidecar.api import routes
from kvrelay_sidecar.engine.flags import REFUSED, ServerFlags

ANSWERED_BY_THE_SIDECAR = ("/health", "/ping", "/metrics", "/ready")
ONLY_ON_THE_SUPERVISORS_PORT = ("/readyz",)
DECLARATION = re.compile(
    r"""(?:@\w+\.(?:get|post|put|patch|delete|websocket|api_route)|\.add_api_route|\.mount|\bMount)"""
    r"""\(\s*f?"(/[^"]*)\""""
)

LEFT_TO_THE_ENGINE = """
    model_tag config headless_client_handshake_address middleware
    lora_modules chat_template chat_template_content_format trust_request_chat_template
    trust_request_mm_kwargs default_chat_template_kwargs reasoning_effort_map response_role
    return_tokens_as_token_ids enable_auto_tool_choice exclude_tools_when_tool_choice_none
    tool_call_parser tool_parser_plugin tool_strict_level tool_server max_log_len
    enable_prompt_tokens_details enable_per_request_metrics enable_server_load_tracking
    enable_force_include_usage sse_keep_alive_interval enable_tokenizer_info_endpoint
    enable_log_outputs enable_log_deltas cohere_is_reasoning_model cohere_format
    anthropic_disabled_thinking_effort log_error_stack fingerprint_mode fingerprint_value
    max_tokenize_tokens uvicorn_log_level disable_uvicorn_access_log
    allow_credentials allowed_origins allowed_methods allowed_headers enable_request_id_headers
    disable_fastapi_docs enable_offline_docs enable_flash_late_interaction
    endpoint_plugin_stop_timeout
"""
ALWAYS_ON = "enable_ssl_refresh"
ONLY_WITH_A_REFUSED_FLAG = """
    data_parallel_supervisor_port dp_supervisor_probe_interval_s dp_supervisor_probe_timeout_s
    dp_supervisor_probe_failure_threshold
"""


def undecided_routes(paths):
    served = [route.path for route in (*routes.ENGINE_ROUTES, *routes.OWN_ENGINE, routes.MODELS)]
    known = [*served, *ANSWERED_BY_THE_SIDECAR, *ONLY_ON_THE_SUPERVISORS_PORT, "/static"]
    known += [path for paths in routes.REFUSED.values() for path in paths]
    patterns = [re.sub(r"\{\w+\}", "[^/]+", path) for path in known]
    return sorted(path for path in paths if not any(re.fullmatch(it, path) for it in patterns))


def test_every_route_is_served_or_refused_by_name():
    """The source is read, since no one server has the routes of every task and mode."""
    entrypoints = Path(find_spec("vllm").origin).with_name("entrypoints")
    paths = {p for file in entrypoints.rglob("*.py") for p in DECLARATION.findall(file.read_text())}
    assert {"/v1/completions", "/v1/realtime", "/sleep"} <= paths and len(paths) > 70
    assert undecided_routes({*paths, "/v1/a_later_route"}) == ["/v1/a_later_route"]


def test_every_server_flag_is_followed_left_to_the_engine_or_refused_by_name():
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def names(add):
        return {action.dest for action in add(FlexibleArgumentParser())._actions}

    every, engines = names(make_arg_parser), names(AsyncEngineArgs.add_cli_args)
    ours = {field.name for field in fields(ServerFlags)} - {"refused"}
    ours |= {flag[2:].replace("-", "_") for flag in REFUSED}
    decided = ours | set(f"{LEFT_TO_THE_ENGINE} {ALWAYS_ON} {ONLY_WITH_A_REFUSED_FLAG}".split())
    assert every - engines - decided == set()
    assert decided - every == set()
