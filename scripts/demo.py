"""`make demo`: start a cluster, stream one long chat, draw its transfer, and stop."""

import json
import signal
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download

from kvrelay.v1.admin_pb2 import Transfer
from kvrelay.v1.types_pb2 import TRANSFER_STATE_COMPLETED
from kvrelay_cli.admin import dial
from kvrelay_cli.output import printable
from kvrelay_cli.up.api_key import api_key
from kvrelay_cli.up.command import DEFAULT_MODEL
from kvrelay_cli.up.plan import Addresses
from kvrelay_core.address import Address

KVRELAY = (sys.executable, "-m", "kvrelay_cli")
ROOT = Path(__file__).resolve().parent.parent
STORY = Path(__file__).with_name("demo_story.txt").read_text("utf-8")
QUESTION = "What is the name of the lighthouse keeper's dog?"

_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def choose_model() -> str:
    """The default model if it can be downloaded, or else random weights in its shape."""
    try:
        snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    except Exception as error:  # The hub's client raises its HTTP library's errors too.
        cause = printable(str(error).partition("\n")[0])
        print(f"Cannot download {DEFAULT_MODEL}: {cause}")
        print("Going on with random weights, so the answer will be nonsense.", flush=True)
        # The tests' own generator makes them.
        generate = "from tests.engines.models import smollm_shaped; print(smollm_shaped())"
        path = subprocess.check_output([sys.executable, "-c", generate], cwd=ROOT, text=True)
        return path.strip()
    return DEFAULT_MODEL


@contextmanager
def cluster(model: str, addresses: Addresses) -> Iterator[None]:
    ports = (f"--port={addresses.clients.port}", f"--control-port={addresses.control.port}")
    shape = (f"--model={model}", "--prefill=1", "--decode=1")
    up = subprocess.Popen([*KVRELAY, "up", *shape, *ports])
    try:
        while not is_healthy(addresses.clients):
            if up.poll() is not None:
                sys.exit(up.returncode or 1)
            time.sleep(0.5)
        time.sleep(1)  # `up` shares this terminal, and is about to print its welcome.
        yield
    finally:
        up.send_signal(signal.SIGINT)
        up.wait()


def is_healthy(gateway: Address) -> bool:
    try:
        _http.open(f"http://{gateway}/health", timeout=5).close()
    except OSError:
        return False
    return True


def chat(model: str, gateway: Address) -> str:
    """Stream the answer to the terminal, and return its transfer's id."""
    message = {"role": "user", "content": f"{STORY}\n{QUESTION}"}
    body = {"model": model, "messages": [message], "stream": True}
    request = urllib.request.Request(
        f"http://{gateway}/v1/chat/completions",
        json.dumps(body | {"temperature": 0, "max_tokens": 48}).encode(),
        {"Content-Type": "application/json", **dict(api_key().token.metadata)},
    )
    print(f"\n> [a story of {len(STORY.split())} words] {QUESTION}\n", flush=True)
    with _http.open(request, timeout=300) as response:
        for line in response:
            if line.startswith(b"data: {"):
                event = json.loads(line.removeprefix(b"data: "))
                if "error" in event:
                    sys.exit(f"\ndemo: the answer ended with an error: {event['error']}")
                text = event["choices"][0]["delta"].get("content") or ""
                print("\n".join(map(printable, text.split("\n"))), end="", flush=True)
        return str(response.getheader("x-kvrelay-transfer-id", ""))


def completed(control: Address, transfer_id: str) -> Transfer:
    """The transfer, once its last report has arrived. That can trail a short answer."""
    with dial(control) as client:
        for _ in range(50):
            transfer = client.transfer(transfer_id)
            if transfer.state == TRANSFER_STATE_COMPLETED:
                break
            time.sleep(0.1)
    return transfer


def main() -> None:
    model = choose_model()
    addresses = Addresses.claim(port=0, control_port=0)
    with cluster(model, addresses):
        transfer_id = chat(model, addresses.clients)
        if not transfer_id:
            sys.exit("\ndemo: the request ran on one engine, so no KV was pulled")
        transfer = completed(addresses.control, transfer_id)
        print(f"\n\n$ kvrelay transfers get {transfer_id}\n", flush=True)
        get = ("transfers", "get", transfer_id, f"--control={addresses.control}")
        subprocess.run([*KVRELAY, *get], check=True)
        print(flush=True)
        if transfer.state != TRANSFER_STATE_COMPLETED or not transfer.tokens_pulled:
            sys.exit("demo: the decode engine did not pull the prompt's KV")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
