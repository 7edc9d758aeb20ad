import pytest
import torch

from engine.devices.cuda import CudaDevice
from tests.engine.scenarios import assert_same, play_together
from tests.engine.strict import StrictDevice

pytestmark = pytest.mark.gpu
pytest.importorskip("transformers")

from tests.engine.speculators import USUAL, drafting_core, greedy, proposals_of  # noqa: E402


@pytest.mark.parametrize("method", USUAL)
def test_a_speculator_proposes_in_graphs_what_it_does_on_the_host_and_without_a_wait(method, tmp_path):
    asked, settings = greedy([3, 14, 40], 20), {"max_num_batched_tokens": 24}
    with drafting_core(StrictDevice(0), USUAL[method](), tmp_path, 3, **settings) as core:
        wanted, replies = proposals_of(core), play_together(core, *asked)
    with drafting_core(CudaDevice(reference=False), USUAL[method](), tmp_path, 3, **settings) as core:
        found = proposals_of(core)
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert_same(play_together(core, *asked), replies)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert not core.stats().eager_steps
    assert found == wanted != []
