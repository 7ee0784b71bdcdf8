import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests.project.tools import ROOT, program, run

BASELINE = ROOT / "proto/baseline.binpb"


def breaks_in(folder):
    """The rules that the protos in `folder` break, against the last release's."""
    command = (program("buf"), "breaking", f"--against={BASELINE}", "--error-format=json")
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == (100 if result.stdout else 0), result.stderr
    return {json.loads(line)["type"] for line in result.stdout.splitlines()}


def test_the_protos_pass_buf_lint():
    assert run(program("buf"), "lint", cwd=ROOT / "proto") == ""


def test_the_protos_break_nothing_that_was_released():
    assert breaks_in(ROOT / "proto") == set()


def test_a_planted_break_is_caught(tmp_path):
    shutil.copytree(ROOT / "proto", tmp_path, dirs_exist_ok=True)
    for name, pattern, replacement in (
        ("admin", r"rpc EvictInstance\(", "rpc ExpelInstance("),
        ("cluster", r"string instance_id =", "bytes instance_id ="),
        ("cluster", r"string peer_url =", "string peer_address ="),
    ):
        file = tmp_path / f"kvrelay/v1/{name}.proto"
        file.write_text(re.sub(pattern, replacement, file.read_text(), count=1))
    assert breaks_in(tmp_path) >= {"RPC_NO_DELETE", "FIELD_SAME_TYPE", "FIELD_SAME_NAME"}


def test_the_wheel_has_the_protos_and_not_the_baseline():
    files = {Path(file.path) for file in WheelBuilder(str(ROOT)).recurse_included_files()}
    assert ROOT / "proto/kvrelay/v1/admin.proto" in files
    assert BASELINE not in files


@pytest.mark.slow
def test_the_stubs_import_under_the_oldest_libraries_that_vllm_allows(tmp_path):
    oldest = ("protobuf==5.29.6", "grpcio==1.71.2")
    run(sys.executable, "-m", "pip", "install", "--no-compile", "--target", tmp_path, *oldest)
    stubs = [f"kvrelay.v1.{stub.stem}" for stub in (ROOT / "proto/kvrelay/v1").glob("*_pb2*.py")]
    script = (
        f"import google.protobuf, grpc, kvrelay.client, {', '.join(stubs)};"
        "print(f'protobuf=={google.protobuf.__version__} grpcio=={grpc.__version__}')"
    )
    # -S: nothing from the environment's own packages.
    env = {"PYTHONPATH": f"{tmp_path}:{ROOT / 'proto'}"}
    assert tuple(run(sys.executable, "-S", "-c", script, env=env).split()) == oldest
