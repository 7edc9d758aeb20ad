"""With this plugin, any test of the CPU kernels runs them as another processor would. The player is left out.

DEGAS_TEST_PROCESSOR=neoverse-v1 pytest -n 0 -p tests.engine.kernels.emulation.plugin TESTS
"""

import atexit
import functools
import os

import torch
from llvmlite import binding

from tests.engine.kernels.emulation.processors import PROCESSORS, VARIABLE

PROCESSOR = PROCESSORS[os.environ[VARIABLE]]

# Numba asks what its host is once, as the kernels are imported. It then compiles code that is never called here.
os.environ |= {"NUMBA_CPU_NAME": os.environ[VARIABLE], "NUMBA_CPU_FEATURES": PROCESSOR.features}
binding.initialize_all_targets()
binding.initialize_all_asmprinters()
binding.get_process_triple = lambda: f"{PROCESSOR.architecture}-unknown-linux-gnu"

from engine.kernels.cpu import compiler, memory, tape, team  # noqa: E402
from tests.engine.kernels.emulation.guest import Guest  # noqa: E402


@functools.cache
def _guest(kernel, kinds):
    guest = Guest(PROCESSOR, compiler.compiled(kernel, kinds), len(kinds))
    atexit.register(guest.close)
    return guest


def _run(kernel, tasks, arguments):
    if tasks:
        _guest(kernel, tuple(map(tape.kind_of, (*tasks[0], *arguments)))).run(tasks, arguments)


class EmulatedTeam:
    def __init__(self, members):
        compiler.compiled(team.player.play, ("int64", "int", "int64"))

    def play(self, recorded):
        for call in recorded._calls:
            live = call.lines if call.live is None else min(int(call.live), call.lines)
            lines = [(first, min(first + call.grain, live)) for first in range(0, live, call.grain)]
            scratch = torch.full([call.scratch], torch.nan)
            _run(
                call.kernel, [(*each, part) for each in lines for part in range(call.parts)], (scratch, *call.arguments)
            )

    def close(self):
        pass


team.Team, tape.run_now = EmulatedTeam, lambda kernel, *arguments: _run(kernel, [()], arguments)
memory._SLAB_BYTES = 0  # a tensor travels with all its storage
