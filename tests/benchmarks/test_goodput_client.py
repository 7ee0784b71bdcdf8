import asyncio

from aiohttp import web
from aiohttp.test_utils import TestServer

from benchmarks.goodput import client
from benchmarks.goodput.cells import Arrival, Objectives


async def test_a_request_whose_client_left_meets_no_objective():
    async def never_answer(request):
        await asyncio.Event().wait()

    app = web.Application()
    app.router.add_post("/v1/completions", never_answer)
    async with TestServer(app) as server:
        url = server.make_url("")
        (served,) = await client.send_all(url, [Arrival(0, 4, 1)], ["a"], patience=0.05)
    assert not served.meets(Objectives(first_token=60, token_gap=60))
