"""What users can depend on in one version of kvrelay, as sets of short statements by category.

Nothing here lists what a version should have. Each statement comes from the version's files, from
introspecting its code or from watching a cluster of it. So whatever one version states and a later
one does not has been removed or changed.
"""

import ast
import functools
import json
import re
import secrets
import tomllib
from collections import defaultdict
from contextlib import closing

import grpc
import yaml
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.v1.experts_pb2 import FollowRequest
from kvrelay.v1.experts_pb2_grpc import ExpertServiceStub
from tests.collector import Collector
from tests.compatibility.admin_commands import run_admin_commands
from tests.compatibility.cluster import Cluster, held_open
from tests.engines.processes import eventually

PREFILL, DECODE, ATTENTION = "prefill-0", "decode-0", "both-0"
IMAGE = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
LOCAL_REQUESTS = {
    "a short prompt": {"prompt": [1, 2]},
    "prompt_logprobs": {"prompt_logprobs": 1},
    "use_beam_search": {"use_beam_search": True},
    "prompt_embeds": {"prompt_embeds": "AAAA"},
    "a list with an empty prompt": {"prompt": ["a", ""]},
    "an unknown model": {"model": "absent"},
    "an image": {"route": "/v1/chat/completions", "messages": [IMAGE]},
    "a batch": {"route": "/v1/chat/completions/batch"},
    "background": {"route": "/v1/responses", "background": True},
    "previous_response_id": {"route": "/v1/responses", "previous_response_id": "resp_0"},
    "truncation": {"route": "/v1/responses", "truncation": "auto"},
    "a built-in tool": {"route": "/v1/responses", "tools": [{"type": "web_search"}]},
}


def surface_of(version, folder, released_docs):
    """`released_docs` tells the reasons apart from all the other strings in the source."""
    surface = defaultdict(set)
    for part in (version.run_program("introspect"), _files(version.tree), _live(version, folder)):
        for category, statements in part.items():
            surface[category] |= set(statements)
    # An option's variable may be derived from its name, and so not be spelled out in the source.
    surface["variables"] |= set(re.findall(r" reads (\w+)", "\n".join(surface["options"])))
    # Some names appear only with real engines or after faults, so they are looked up in the source.
    for word in surface.pop("words"):
        if re.fullmatch(r"KVRELAY_\w*[A-Z]", word):
            surface["variables"].add(word)
        elif re.fullmatch(r"x-kvrelay-[\w-]+|/kvrelay/.+", word):
            surface["headers"].add(f"the source has {word}")
        elif re.fullmatch(r"(experts|ffn)\.\w+", word):
            surface["spans"].add(word)
        elif word in documented_reasons(released_docs):
            surface["reasons"].add(f"the source has {word}")
    return dict(surface)


@functools.cache
def documented_reasons(docs):
    tables = re.search(r"'s reason \|.*?\n## ", (docs / "api.md").read_text(), re.DOTALL)[0]
    return set(re.findall(r"^\| `(\w+)` \|", tables, re.MULTILINE))


def _leaves(value, path=""):
    """Each path into nested JSON, with the value there. A list's items share the path `[]`."""
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _leaves(item, f"{path}.{key}")
    elif isinstance(value, list) and value:
        for item in value:
            yield from _leaves(item, f"{path}[]")
    else:
        yield path, value


def _files(tree):
    return {
        "helm values": _helm_values(tree / "deploy/helm/kvrelay"),
        "compose services": _compose_services(tree),
        "entry points": _entry_points(tree),
    }


def _helm_values(chart):
    for path, value in _leaves(yaml.safe_load((chart / "values.yaml").read_text())):
        yield f"{path} defaults to {value!r}"
    # The schema also has the values without a default, such as those of a pool.
    for path, value in _leaves(json.loads((chart / "values.schema.json").read_text())):
        if path.endswith((".type", ".type[]", ".enum[]", ".$ref")):
            yield f"the schema has {path} {value!r}"


def _compose_services(tree):
    for file in tree.glob("docker-compose*.yml"):
        # BaseLoader ignores Compose's own tags, such as !override.
        content = yaml.load(file.read_text(), yaml.BaseLoader)
        for section in ("services", "volumes", "secrets"):
            yield from (f"{file.name} has {section}.{name}" for name in content.get(section, ()))


def _entry_points(tree):
    """Those whose target exists. Where the target lives is internal."""
    project = tomllib.loads((tree / "pyproject.toml").read_text())["project"]
    for group, entries in {"scripts": project["scripts"], **project["entry-points"]}.items():
        for name, target in entries.items():
            module, _, function = target.partition(":")
            for file in tree.glob(f"*/{module.replace('.', '/')}.py"):
                if function in (getattr(n, "name", "") for n in ast.parse(file.read_text()).body):
                    yield f"{group} has {name}"


def _live(version, folder):
    with closing(Collector()) as collector:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "20"}
        with Cluster(folder, version, dict.fromkeys((PREFILL, DECODE), version), env) as cluster:
            cluster.add_sidecar(ATTENTION, version, "--remote-experts")
            # The later categories also show what the earlier ones made the cluster do.
            surface = {"spans": list(_spans(cluster, collector))}
            surface |= _headers_and_reasons(cluster)
            _attach_expert_rank(cluster)
            surface |= _command_results(run_admin_commands(version, cluster, DECODE))
            surface["routes"] = list(_routes(cluster))
            surface["metrics"] = list(_metrics(cluster))
            return surface


def _spans(cluster, collector):
    policy = cluster.admin.policy()
    policy.trace_layers = True
    cluster.admin.update_policy(policy, "trace_layers")
    trace_id = secrets.token_hex(16)
    cluster.http.headers["traceparent"] = f"00-{trace_id}-{secrets.token_hex(8)}-01"
    cluster.finished_transfer(cluster.post(DECODE))
    del cluster.http.headers["traceparent"]
    policy.trace_layers = False
    cluster.admin.update_policy(policy, "trace_layers")

    # Each process exports its spans in order, so those of a later request show that all have come.
    later = cluster.finished_transfer(cluster.post(DECODE)).trace_id

    def all_have_exported():
        assert len({received.instance for received in collector.trace(later)}) == 3

    eventually(all_have_exported)
    spans = {received.span.span_id: received.span for received in collector.trace(trace_id)}
    for span in spans.values():
        yield span.name
        yield from (f"{span.name} has the attribute {each.key}" for each in span.attributes)
        if parent := spans.get(span.parent_span_id):
            yield f"{span.name} is a child of {parent.name}"


def _headers_and_reasons(cluster):
    responses = {
        "a long prompt": cluster.post(DECODE),
        "a stream": cluster.post(DECODE, stream=True),
    }
    for response in responses.values():
        cluster.finished_transfer(response)
    responses |= {case: cluster.post(DECODE, **body) for case, body in LOCAL_REQUESTS.items()}
    for name in (PREFILL, DECODE):
        with cluster.drained(name):
            responses[f"{name} drained"] = cluster.post(DECODE)
    headers, reasons = [], []
    for case, response in responses.items():
        assert response.is_success, (case, response.text)
        ours = [name for name in response.headers if name.startswith(("x-kvrelay", "x-request"))]
        headers += [f"{case} gets {name}" for name in ours]
        headers.append(f"{case} is {response.headers.get('x-kvrelay-mode')}")
        if reason := response.headers.get("x-kvrelay-reason"):
            reasons.append(f"{case} is local for {reason}")
    return {"headers": headers, "reasons": reasons}


def _attach_expert_rank(cluster):
    """Play a rank of an attention engine, so that the metrics and keys of expert pools appear."""
    need = {"fingerprint": {"model": "moe"}, "layers": ["layer.0"]}
    request = FollowRequest(need=need, usage={"calls": 1, "retries": {"link": 1}})
    channel = cluster.enter_context(
        grpc.insecure_channel(cluster.connectors[ATTENTION], [("grpc.enable_http_proxy", 0)])
    )
    call = ExpertServiceStub(channel).Follow(held_open(cluster, request), wait_for_ready=True)
    cluster.callback(call.cancel)

    def has_pool():
        assert cluster.admin.status().expert_pools

    eventually(has_pool)


def _command_results(outcomes):
    codes = [f"{line} exits with {outcome.code}" for line, outcome in outcomes.items()]
    keys = []
    for line, outcome in outcomes.items():
        if line.endswith("--json"):
            for path, value in _leaves(outcome.json):
                # A key whose value is empty or null here may be filled in another run.
                parts = re.split(r"(?=[.\[])", path)
                keys += [f"{line} has {''.join(parts[: n + 1])}" for n in range(1, len(parts))]
                if value not in (None, [], {}):
                    keys.append(f"{line} has a {type(value).__name__} at {path}")
    policy = outcomes["policy get --json"].json
    defaults = [f"the policy's {name} is {value!r}" for name, value in policy.items()]
    return {"exit codes": codes, "json keys": keys, "policy defaults": defaults}


def _routes(cluster):
    paths = ["/", "/overview", "/metrics", "/version", "/v1/models"]
    paths += ["/health", "/ready", "/leader", "/ping"]
    for name, url in {
        "the control plane": cluster.control.url,
        "a sidecar": cluster.urls[DECODE],
    }.items():
        for path in paths:
            if cluster.http.get(url + path).is_success:
                yield f"{name} answers GET {path}"
    for path in ("/v1/messages", "/v1/messages/count_tokens", "/tokenize", "/detokenize"):
        if cluster.post(DECODE, path).is_success:
            yield f"a sidecar answers POST {path}"


def _metrics(cluster):
    # An instant engine hangs up on a body without a prompt, which the gateway counts as a failover.
    cluster.http.post(f"{cluster.urls[DECODE]}/v1/chat/completions", json={"messages": []})
    for url in (cluster.control.url, cluster.urls[DECODE], cluster.urls[ATTENTION]):
        for family in text_string_to_metric_families(cluster.http.get(f"{url}/metrics").text):
            if family.name.startswith("kvrelay") and not family.name.endswith("_created"):
                name = family.name + "_total" * (family.type == "counter")
                yield f"{name} is a {family.type}"
                for sample in family.samples:
                    yield f"{name} has the labels {sorted(sample.labels.keys() - {'le'})}"
                    if bound := sample.labels.get("le"):
                        yield f"{name} has the bucket {bound}"
