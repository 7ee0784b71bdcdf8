"""Regenerate the gRPC stubs, or with --check, fail if the committed ones are stale.

Stubs refuse to load under a protobuf or grpcio older than their generator. So the generator
is the oldest that vLLM's own requirements allow, and lives apart from the environment's packages.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

GENERATOR = "grpcio-tools==1.71.2"
PROTO = Path(__file__).resolve().parent.parent / "proto"


def install_generator() -> Path:
    home = Path(sys.prefix) / "share" / GENERATOR.replace("==", "-")
    if not home.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", home, GENERATOR], check=True)
    return home


def generate() -> dict[Path, str]:
    """The text of every stub, by its path in the checkout."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "PYTHONPATH": str(install_generator())}
    protos = sorted(PROTO.rglob("*.proto"))
    services = [proto for proto in protos if "\nservice " in proto.read_text()]
    with tempfile.TemporaryDirectory() as out:
        for flags, files in (
            ([f"--python_out={out}", f"--mypy_out=quiet:{out}"], protos),
            ([f"--grpc_python_out={out}", f"--mypy_grpc_out=quiet:{out}"], services),
        ):
            protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO}"]
            subprocess.run([*protoc, *flags, *files], check=True, env=env)
        return {PROTO / f.relative_to(out): f.read_text() for f in Path(out).rglob("*_pb2*")}


def main() -> None:
    fresh = generate()
    committed = {stub: stub.read_text() for stub in PROTO.glob("*/*/*_pb2*")}
    stale = sorted(stub for stub in fresh | committed if fresh.get(stub) != committed.get(stub))
    if stale and "--check" in sys.argv:
        sys.exit(f"stale stubs, run `make proto`: {', '.join(stub.name for stub in stale)}")
    for stub in stale:
        if stub in fresh:
            stub.write_text(fresh[stub])
        else:
            stub.unlink()


if __name__ == "__main__":
    main()
