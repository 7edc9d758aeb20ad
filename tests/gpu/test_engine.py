from contextlib import contextmanager

import pytest
import torch

from engine.devices.cuda import CudaDevice
from engine.errors import DegasError
from tests.gpu.cases import EngineCases

pytestmark = pytest.mark.gpu


class TestOnTheCard(EngineCases):
    @pytest.fixture
    def serving(self):
        import triton

        def refuse(**compilation):
            raise AssertionError(f"{compilation['repr']} was compiled after the warm-up")

        @contextmanager
        def guarded():
            triton.knobs.runtime.jit_cache_hook = refuse
            torch.cuda.set_sync_debug_mode("error")
            try:
                yield
            finally:
                torch.cuda.set_sync_debug_mode("default")
                triton.knobs.runtime.jit_cache_hook = None

        return guarded


@pytest.mark.whole_card
def test_the_cache_that_is_offered_can_be_had_and_more_than_the_card_is_refused():
    device = CudaDevice(reference=False)
    offered = device.cache_bytes()
    assert device.buffer((offered,), torch.uint8).numel() == offered > 0
    with pytest.raises(DegasError, match="no room"):
        device.buffer((2**42,), torch.uint8)
    torch.cuda.empty_cache()
