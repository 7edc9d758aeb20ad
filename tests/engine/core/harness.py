"""The tiny model on the strict device, and the plain run that it is held against."""

from functools import cache

from tests.engine.scenarios import BLOCKING, assert_nothing_held, assert_same, play, scenario, tiny_core, undisturbed
from tests.engine.strict import StrictDevice, poison


def strict_core(seed=0, kernels=None, **settings):
    """Whatever the scheduler frees is poisoned at once, even if the device has yet to run a step that uses it."""
    core = tiny_core(device := StrictDevice(seed, kernels), **settings)
    device.sealed = True
    scheduler, programs = core.scheduler, core.runner.programs
    release, take = scheduler._release, scheduler.pages.take

    def poison_page(page):
        for layer in programs.cache:
            poison(layer[:, page])

    def release_and_poison(row):
        release(row)
        poison(programs.rows.cells[row.index])
        for page in set(row.pages).intersection(scheduler.pages._free):
            poison_page(page)

    def take_and_poison():
        poison_page(page := take())
        return page

    scheduler._release, scheduler.pages.take = release_and_poison, take_and_poison
    return core


def blocking(arrivals, **settings):
    """Depth 1 with room for all, no cache and no aborts."""
    return play(strict_core(**BLOCKING | settings), undisturbed(arrivals))


@cache
def expected(seed):
    return blocking(scenario(seed).arrivals)


def check(seed, plant=lambda core: None, **settings):
    """Play a scenario in tight limits and a hostile order. Returns the engine's Stats."""
    traffic = scenario(seed)
    core = strict_core(seed, **traffic.settings | settings)
    plant(core)
    replies = play(core, traffic.arrivals)
    core.close()
    assert_same(replies, expected(seed))
    assert_nothing_held(core)
    return core.stats()
