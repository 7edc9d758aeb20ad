"""A gateway without a replica."""

import asyncio
import subprocess
import sys

from tests.deployments.inline import Inline, model_config, until


def test_gateway_loads_neither_torch_nor_tokenizers_nor_pillow():
    code = "import sys, deployments.gateway.deployment; print(*{'torch', 'tokenizers', 'PIL'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout.split() == []


def test_draining_gateway_counts_running_requests_and_takes_only_those_that_watch_it():
    async def scene():
        server = Inline(model_config("m"), [])
        drain = server.gateway.drain
        waiting = asyncio.create_task(server.ask("/v1/completions", {"prompt": "a"}))
        await until(lambda: drain.running)
        drain.started = True
        statuses = [(await server.ask(path)).status for path in ("/v1/models", "/metrics", "/status")]
        assert (statuses, drain.running) == ([503, 200, 200], 1)
        waiting.cancel()
        await until(lambda: not drain.running)

    asyncio.run(scene())
