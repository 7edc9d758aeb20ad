"""A quantized engine in its graphs, against the same model unpacked in float32 on the host."""

from contextlib import closing

import pytest
import torch

from engine.devices.cuda import CudaDevice
from tests.engine.quantized_models import MIXED, WIDE, logprobs, packed_and_unpacked, quantized_core
from tests.engine.strict import StrictDevice
from tests.gpu.test_engine import without_waiting_or_compiling

pytestmark = pytest.mark.gpu

LENGTHS = 5, 100, 400, 700  # each takes the products another way


@pytest.mark.parametrize(
    ("layouts", "dtype", "cache", "tolerance"),
    [
        (MIXED, "float32", "auto", 1e-3),
        (MIXED, "bfloat16", "auto", 0.1),
        ({"proj": "AWQ"}, "float16", "auto", 0.02),
        ({"proj": "FP8"}, "bfloat16", "fp8", 0.4),
        ({"proj": "FP8 blocks"}, "bfloat16", "auto", 0.3),
        ({"proj": "W8A8"}, "float16", "auto", 0.15),
    ],
    ids=["mixed in float32", "mixed", "AWQ", "FP8 and its cache", "FP8 blocks", "W8A8"],
)
def test_a_quantized_engine_gives_its_unpacked_models_logprobs(layouts, dtype, cache, tolerance):
    packed, unpacked = packed_and_unpacked(layouts)
    plain = quantized_core(StrictDevice(0), unpacked, WIDE, "float32")
    with closing(quantized_core(CudaDevice(reference=False), packed, WIDE, dtype, kv_cache_dtype=cache)) as core:
        with without_waiting_or_compiling():
            found = [logprobs(core, length) for length in LENGTHS]
        assert not core.stats().eager_steps
    torch.testing.assert_close(found, [logprobs(plain, length) for length in LENGTHS], atol=tolerance, rtol=0)
