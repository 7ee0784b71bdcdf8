"""Gives a real engine the faults that a test asks for, which real bugs cannot be relied on for.

A prompt that begins with `CRASH`, `HANG` or `SLOW` does that to the step that schedules it. While
an instance is `failing`, its API server answers 500 to every POST, but stays healthy.

An engine that is started with `ENGINE_ARGS` and `engine_env` imports this module.
"""

import contextlib
import os
import time
from pathlib import Path

from tests.engines import miswiring

ENGINE_ARGS = [
    *("--worker-extension-cls", f"{__name__}.Extension"),
    *("--middleware", f"{__name__}.FailOnDemand"),
]
CRASH, HANG, SLOW = ([7, 7, 7, kind] for kind in (11, 12, 13))
SLOW_SECONDS = 20
_SWITCH = "KVRELAY_TEST_FAILING"


def engine_env(folder, name):
    path = miswiring.engine_env(folder)["PYTHONPATH"]
    return {_SWITCH: str(folder / f"{name}.failing"), "PYTHONPATH": path}


@contextlib.contextmanager
def failing(folder, name):
    """Yields a function that counts the requests which have failed."""
    switch = Path(engine_env(folder, name)[_SWITCH])
    switch.touch()
    try:
        yield lambda: switch.stat().st_size
    finally:
        switch.unlink()


class Extension:
    """What vLLM mixes into its worker. Only the import matters."""


class FailOnDemand:
    def __init__(self, app):
        self._app, self._switch = app, Path(os.environ[_SWITCH])

    async def __call__(self, scope, receive, send):
        from starlette.responses import JSONResponse

        app = self._app
        if scope.get("method") == "POST":
            with contextlib.suppress(FileNotFoundError), self._switch.open("r+") as switch:
                switch.seek(0, os.SEEK_END)
                switch.write(".")
                app = JSONResponse({"error": {"message": "as the test asked", "code": 500}}, 500)
        await app(scope, receive, send)


def _install():
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    from kvrelay_connector.worker.publisher import Publisher

    execute, layer_computed = WorkerWrapperBase.execute_model, Publisher.layer_computed
    sleeps = []

    def layer_with_faults(publisher, *layers):
        while sleeps:
            time.sleep(sleeps.pop())
        layer_computed(publisher, *layers)

    def execute_with_faults(worker, step, *args, **kwargs):
        for request in step.scheduled_new_reqs:
            start = list((request.prompt_token_ids or ())[:4])
            if start == CRASH:
                raise RuntimeError("as the test asked")
            if start in (HANG, SLOW):
                sleeps[:] = [SLOW_SECONDS if start == SLOW else 3600]
        return execute(worker, step, *args, **kwargs)

    WorkerWrapperBase.execute_model = execute_with_faults
    Publisher.layer_computed = layer_with_faults


if _SWITCH in os.environ:
    _install()
