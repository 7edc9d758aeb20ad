import pytest
import torch

from engine.devices.cuda import CudaDevice
from engine.kernels.selfcheck import check_kernels
from engine.kernels.trials import Trials
from tests.engine.kernels.cases import KernelCases
from tests.engine.kernels.shapes import SHAPES

pytestmark = pytest.mark.gpu


class TestOnTheCard(KernelCases):
    @pytest.fixture
    def device(self):
        device = CudaDevice(reference=False)
        yield device
        device.close()

    @pytest.fixture(params=[torch.bfloat16, torch.float16, torch.float32], ids=str)
    def dtype(self, request):
        return request.param

    @pytest.fixture
    def memory(self):
        return "cuda"

    @pytest.mark.parametrize("shape", SHAPES)
    def test_the_self_check_passes_at_real_sizes(self, device, dtype, shape):
        assert check_kernels(device, SHAPES[shape], dtype) is None

    @pytest.mark.parametrize("shape", ["llama-8b", "qwen2.5-7b", "smollm2-135m"])
    def test_attention_equals_the_reference_in_a_step_that_fills_the_card(self, device, dtype, shape):
        runs = [(row, 29 * row, 1) for row in range(100)] + [(100, 7000, 1), (101, 1500, 700), (102, 0, 1000)]
        Trials(device, SHAPES[shape], dtype).attention(runs, 256, 2048)
