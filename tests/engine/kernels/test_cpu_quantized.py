"""The CPU's kernels for quantized weights, against the floats that the weights stand for."""

from dataclasses import replace

import pytest
import torch

from engine.devices.cpu import CpuDevice
from engine.errors import DegasError
from engine.kernels.cpu.quantized.packing import QuantizedPacker
from engine.kernels.cpu.target import TARGET
from engine.kernels.operands import Operands, ints
from engine.kernels.ops.matrices import matrix_cases
from engine.runner.selfcheck import check
from tests.counts import usually
from tests.engine.kernels.quantized_cases import FORMS, Form, quantized
from tests.engine.scenarios import SPEC

SHAPES = [(1, 1), (33, 75), (64, 256), (101, 600)]  # outputs and inputs
VARIANTS = {
    "AVX-512 VNNI": replace(TARGET, byte_dot="vnni", vectors=32),
    "AVX-512": replace(TARGET, byte_dot="pairs", vectors=32),
    "AVX-VNNI": replace(TARGET, byte_dot="vnni", vectors=8),
    "AVX2": replace(TARGET, byte_dot="pairs", vectors=8),
    "ARM": replace(TARGET, byte_dot="sdot", vectors=8),
}
ROUNDED = [name for name in FORMS if name != "fp8"]
SOME_ROUNDED = [
    *[("AVX-512", name) for name in ("Q8_0", "Q5_K", "Q6_K")],
    *[("AVX2", name) for name in ("Q5_0", "gptq")],
    ("AVX-VNNI", "Q4_0"),
    ("ARM", "IQ4_XS"),
]


@pytest.fixture(scope="module")
def device():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEGAS_CPU_THREADS", "3")
        device = CpuDevice(reference=False)
    yield device
    device.close()


def seeded(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def product(device, x, packed, bias=None, gelu=False):
    """Into the middle of a wider tensor, with padding below."""
    wide = torch.full((len(x) + 3, packed.outputs + 5), 7.0)
    padded = torch.cat([x, torch.full((3, x.shape[1]), torch.nan)])
    device.kernels.linear(padded, packed, bias, wide[:, 2:-3], ints([len(x)]), gelu)
    device.synchronize()
    result = wide[: len(x), 2:-3].clone()
    wide[: len(x), 2:-3] = 7
    assert (wide == 7).all()
    return result


def assert_exact(got, x, weight):
    floats = weight.unpacked().double()
    assert ((got - x.double() @ floats.T).abs() <= 2e-6 * (x.double().abs() @ floats.abs().T)).all()


def assert_ignores_the_batch(device, x, packed):
    whole, bias = product(device, x, packed), seeded(packed.outputs).to(packed.dtype)
    for lines in 0, 1, 2, 9, 33:
        assert torch.equal(product(device, x[len(x) - lines :], packed, bias), whole[len(x) - lines :] + bias)


@pytest.mark.parametrize("name", usually(["Q3_K", "gptq", "fp8"], full=FORMS))
def test_in_float32_the_product_is_that_of_the_unpacked_weight(device, name):
    for outputs, inputs in SHAPES:
        weight, x = quantized(FORMS[name], outputs, inputs, torch.float32), seeded(70, inputs)
        packed = device.kernels.pack(weight)
        assert_exact(product(device, x, packed), x, weight)
        assert torch.equal(product(device, torch.eye(inputs), packed), weight.unpacked().T)
    assert_ignores_the_batch(device, x, packed)


@pytest.mark.parametrize("name", usually(["Q2_K", "gptq", "mxfp4"], full=FORMS))
def test_embeddings_are_the_lines_of_the_unpacked_weight(device, name):
    for outputs, inputs in SHAPES:
        weight, out = quantized(FORMS[name], outputs, inputs, torch.bfloat16), torch.full((outputs + 3, inputs), 7.0)
        ids = ints([*range(outputs), outputs, -1, 0])
        device.kernels.embed(device.kernels.pack(weight), ids, out, ints([outputs + 2]))
        device.synchronize()
        assert torch.equal(out[:outputs], weight.unpacked()) and (out[outputs:] == 7).all()


@pytest.mark.parametrize(
    ("variant", "name"), usually(SOME_ROUNDED, full=[(variant, name) for variant in VARIANTS for name in ROUNDED])
)
def test_the_integer_product_errs_only_by_rounding_the_activations(device, variant, name):
    """A variant that this processor lacks runs with its instruction spelled out."""
    for outputs, inputs in SHAPES:
        weight = quantized(FORMS[name], outputs, inputs, torch.bfloat16)
        packed, order = QuantizedPacker(VARIANTS[variant]).pack(weight), slice(None)
        if weight.columns is not None:
            order = weight.columns.argsort()

        # Each span has a 127 beside a 0, so none of these is rounded. The constant ones overflow whatever can.
        most = 63 if packed.layout.saturates else 127
        whole = (seeded(9, inputs) * 40).round().clamp(-most, most)
        whole[0], whole[1], whole[:, ::32], whole[:, 1::32] = most, -most, 127, 0
        whole[1, ::32] = -127
        assert_exact(product(device, whole[:, order] / 8, packed), whole[:, order] / 8, weight)

        x = seeded(70, inputs)
        x[:, 5::97] *= 300
        x[0], x[1], x[2] = 1, -1, 0
        spans = torch.nn.functional.pad(x, (0, -inputs % 32)).view(len(x), -1, 16, 2)
        largest = spans.abs().amax((2, 3))
        if packed.layout.saturates:
            largest = largest.maximum(spans.sum(3).abs().amax(2))
        step, x = (largest / 127).repeat_interleave(32, 1)[:, :inputs][:, order], x[:, order]
        error, floats = product(device, x, packed) - x @ weight.unpacked().T, weight.unpacked()
        assert (error.abs() <= 0.501 * step @ floats.abs().T).all()
    even = (step**2 / 12) @ (floats**2).T
    assert 0.5 < (error**2 / even)[3:, floats.any(1)].mean() < 1.1, "the variance of rounding to the nearest"
    assert_ignores_the_batch(device, x, packed)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_rounding_hides_no_activation_that_is_not_finite(device, poison):
    x = seeded(3, 75)
    x[1, 40] = poison
    got = product(device, x, device.kernels.pack(quantized(FORMS["Q8_0"], 33, 75, torch.bfloat16)))
    assert got[::2].isfinite().all() and not got[1].isfinite().any()


def test_gelu_follows_the_bias_within_a_wider_output(device):
    weight, x, bias = quantized(FORMS["fp8"], 33, 75, torch.float32), seeded(5, 75), seeded(33)
    wanted = torch.nn.functional.gelu(x @ weight.unpacked().T + bias, approximate="tanh")
    torch.testing.assert_close(product(device, x, device.kernels.pack(weight), bias, gelu=True), wanted)


@pytest.mark.parametrize("name", [name for name in FORMS if name != "groups of 24"])
def test_packing_adds_no_bytes(device, name):
    weight = quantized(FORMS[name], 64, 512, torch.bfloat16)
    assert device.kernels.pack(weight).nbytes == weight.nbytes + (0 if weight.columns is None else 4 * 512)


def test_a_matrix_of_several_slabs_is_packed_whole(device):
    weight, x = quantized(FORMS["Q3_K"], 1100, 4096, torch.float32), seeded(2, 4096)
    assert_exact(product(device, x, device.kernels.pack(weight)), x, weight)


def test_groups_that_the_kernels_would_misread_are_refused(device):
    with pytest.raises(DegasError, match="every 12 inputs"):
        device.kernels.pack(quantized(Form(4, group=12), 4, 48, torch.float32))


@pytest.mark.parametrize("name", usually(["Q8_0"], full=list(FORMS)))
def test_the_cases_of_the_start_up_check_pass(device, name):
    for case in matrix_cases(SPEC, Operands(torch.float32), quantized(FORMS[name], 80, 288, torch.float32)):
        check(device, case)
