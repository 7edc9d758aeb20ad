"""The strict device and the scenarios can fail: each fault is planted in a sound loop, and must be caught."""

import pytest
import torch

from engine.core.loop import Loop
from engine.runner.programs import Programs
from tests.engine.core.harness import check, expected
from tests.engine.strict import DeviceFault, StrictDevice, raw

SEEDS = range(8)  # all pass without a fault, in test_equivalence


def slot_freed_early(core):
    """The slot goes back when its step has been launched, and the next step takes it."""
    launch = core.loop._launch

    def launch_and_free():
        core.runner.free_slots[:] = core.runner.slots
        if step := launch():
            core.runner.device.drain()  # the device is done with it; only the commit is not
        return step

    core.loop._launch = launch_and_free


def download_without_its_event(core):
    core.runner._transfer.wait = lambda event: None


def download_queued_before_the_sampler(core):
    """Its wait binds to the event's previous record."""
    sample, wait = core.runner._sample, core.runner._transfer.wait
    core.runner._transfer.wait = lambda event: None
    core.runner._sample = lambda step: (wait(step.events.sampled), sample(step))


def sampler_does_not_wait_for_its_masks(core):
    core.runner._compute.wait = lambda event: None


def row_released_under_a_zombie(core):
    retire = core.scheduler._retire

    def retire_and_release(row):
        row.last_step = -1
        retire(row)

    core.scheduler._retire = retire_and_release


def stale_mask(core):
    """Each mask is the one from before the last commit."""
    enqueue = core._enqueue

    def enqueue_lagging(state):
        if state.constraint:
            fill, masks = state.constraint.fill, []

            def fill_late(mask):
                error = fill(mask)
                masks.append(mask.copy())
                mask[:] = masks[-2:][0]
                return error

            state.constraint.fill = fill_late
        enqueue(state)

    core._enqueue = enqueue_lagging


def pinned_input_overwritten_before_its_upload(core):
    first, second = core.runner.slots
    second.inputs = first.inputs


def value_baked_into_a_graph(core):
    """The sampler takes its number of rows from a Python value. That is right when eager, and frozen in a graph."""
    programs, pack, live = core.runner.programs, core.runner._packer.pack, {"entries": 1}

    def pack_and_note(plan, out):
        live["entries"] = plan.entries
        return pack(plan, out)

    def sample(slot, bucket, *rest):
        Programs.sample(programs, slot, bucket._replace(entries=live["entries"], logits=live["entries"]), *rest)

    programs.sample, core.runner._packer.pack = sample, pack_and_note
    core.runner.device.sealed = False
    core.runner.build_graphs(capture=not core.runner.graphs.eager)


def host_reads_the_device(core):
    core.loop._commit = lambda step, results: (
        step.slot.samples.tokens[0].item(),
        Loop._commit(core.loop, step, results),
    )


def buffer_freed_under_a_graph(core):
    for layer in core.runner.model.decoder._layers:
        layer.attention.projection._rope = None


FAULTS = [
    slot_freed_early,
    download_without_its_event,
    download_queued_before_the_sampler,
    sampler_does_not_wait_for_its_masks,
    row_released_under_a_zombie,
    stale_mask,
    pinned_input_overwritten_before_its_upload,
    value_baked_into_a_graph,
    host_reads_the_device,
    buffer_freed_under_a_graph,
]


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.__name__)
def test_a_planted_fault_is_caught(fault):
    for seed in SEEDS:
        expected(seed)  # here, so that a failure of the sound loop cannot pass for a catch
    # The last two come from following a poisoned index or token, as a GPU would to an illegal address.
    with pytest.raises((AssertionError, DeviceFault, IndexError, OverflowError)):
        for seed in SEEDS:
            check(seed, fault)


def test_the_baked_value_is_harmless_without_graphs():
    assert check(3, value_baked_into_a_graph, enforce_eager=True).steps


@pytest.mark.parametrize(
    "read",
    [lambda x: x.tolist(), lambda x: x.numpy(), lambda x: bool(x[0]), lambda x: x + 1, lambda x: x[[0, 1]]],
)
def test_the_host_may_not_touch_device_memory(read):
    with pytest.raises(DeviceFault):
        read(StrictDevice(0).buffer((4,), torch.int32))


def test_a_copy_must_be_pinned_contiguous_and_of_one_dtype():
    device = StrictDevice(0)
    target, pinned = device.buffer((4, 4), torch.int32), device.pinned((4, 4), torch.int32)
    for bad in [(target, pinned.clone()), (target[:, :2], pinned[:, :2]), (target, pinned.view(torch.float32))]:
        with pytest.raises(DeviceFault):
            device.compute.copy(*bad)
    device.compute.copy(target, pinned.fill_(3))
    assert raw(target)[0, 0] != 3
    device.synchronize()
    assert raw(target)[0, 0] == 3
