"""`kvrelay sidecar` as a process, supervising a fake engine."""

import asyncio
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from kvrelay_sidecar.cluster.directory import DRAINED, DRAINING, READY
from tests.engines.processes import is_alive
from tests.project.tools import ROOT
from tests.sidecar.rig import COMPLETIONS, PROMPT, until

pytestmark = pytest.mark.slow

ENGINE = ("--", sys.executable, "-m", "tests.sidecar.fake_engine")


@pytest.fixture
async def launch(rig):
    await rig.start()
    processes = []

    async def launch(*arguments):
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "kvrelay_cli", "sidecar", "--role", "both", "--id", "d"),
            *("--control", f"127.0.0.1:{rig.control.port}", "--listen", "127.0.0.1:0"),
            *arguments,
            cwd=ROOT,
            stderr=asyncio.subprocess.PIPE,
        )
        processes.append(process)
        return process

    yield launch
    for process in processes:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def ready_engine(rig, other_than=None):
    def latest():
        statuses = rig.control.got("status")
        fit = statuses and statuses[-1].state == READY and statuses[-1].engine_pid != other_than
        return fit and psutil.Process(statuses[-1].engine_pid)

    return await until(latest)


@pytest.mark.parametrize("ending, code", [(signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)])
async def test_no_process_outlives_the_sidecar(rig, launch, ending, code):
    sidecar = await launch(*ENGINE)
    engine = await ready_engine(rig)
    arguments = engine.cmdline()
    private_dir = Path(arguments[arguments.index("--uds") + 1]).parent
    family = psutil.Process(sidecar.pid).children(recursive=True)
    assert engine.children()[0] in family

    sidecar.send_signal(ending)
    assert await sidecar.wait() == code
    await until(lambda: not any(map(is_alive, family)) and not private_dir.exists())


@pytest.mark.parametrize("fate", [signal.SIGUSR1, signal.SIGSTOP], ids=["hung", "silent"])
async def test_a_stuck_engine_is_restarted_with_more_patience_each_time(rig, launch, fate):
    sidecar = await launch(*ENGINE)
    engine = await ready_engine(rig)
    rig.control.set_silence(2, restart_timeout=0.3)
    for waited in (b"0.3", b"0.6"):
        engine.send_signal(fate)
        await sidecar.stderr.readuntil(b"the engine was stuck for %s s" % waited)
        stuck, engine = engine, await ready_engine(rig, other_than=engine.pid)
        assert not is_alive(stuck)


async def test_a_crashed_engine_is_cleared_away_and_restarted(rig, launch):
    await launch(*ENGINE)
    engine = await ready_engine(rig)
    (core,) = engine.children()
    incarnation = rig.control.peers["d"].incarnation
    engine.kill()
    await ready_engine(rig, other_than=engine.pid)
    assert not is_alive(core)
    assert rig.control.peers["d"].incarnation != incarnation
    url = rig.control.got("register")[0].url
    async with rig.session.post(url + COMPLETIONS, json=PROMPT) as response:
        assert response.status == 200
    async with rig.session.get(url + "/metrics") as response:
        assert "kvrelay_sidecar_engine_restarts_total 1.0" in await response.text()


@pytest.mark.parametrize("then", ["drained", "second signal"])
async def test_sigterm_drains(rig, launch, then):
    sidecar = await launch(*ENGINE)
    engine = await ready_engine(rig)
    sidecar.terminate()
    await until(lambda: rig.control.peers["d"].state == DRAINING)
    assert is_alive(engine)
    if then == "drained":
        rig.control.change("d", state=DRAINED)
    else:
        sidecar.terminate()
    assert await sidecar.wait() == 0
    assert not is_alive(engine)


async def test_an_engine_that_dies_at_start_ends_the_sidecar_with_its_log(launch, tmp_path):
    log = tmp_path / "engine.log"
    sidecar = await launch("--engine-log", str(log), *ENGINE, "--crash")
    _, errors = await sidecar.communicate()
    assert sidecar.returncode == 1
    assert errors.decode().endswith("Its log ends:\nno such model: absent\n")
    assert b"Traceback" not in errors
    assert log.read_text() == "no such model: absent\n"


async def test_a_taken_port_is_one_message(rig, launch):
    sidecar = await launch("--peer-listen", f"127.0.0.1:{rig.control.port}", *ENGINE)
    _, errors = await sidecar.communicate()
    assert sidecar.returncode == 1
    assert errors.decode().startswith("kvrelay: the peer listener cannot listen on")
    assert errors.count(b"\n") == 1
