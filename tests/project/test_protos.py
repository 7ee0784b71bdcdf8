import sys

import pytest

from tests.project.tools import ROOT, program, run


def test_the_protos_pass_buf_lint():
    assert run(program("buf"), "lint", cwd=ROOT / "proto") == ""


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
