"""Counting this machine's GPUs, with a stand-in for NVIDIA's driver."""

import ctypes
from types import SimpleNamespace

import pytest

from deployments.cluster.local import machine
from engine.errors import DegasError


def test_cards_are_counted_unless_their_driver_is_too_old_for_torch(monkeypatch):
    def count(cards, cuda):
        def giving(value):
            return lambda pointer: setattr(pointer._obj, "value", value)

        driver = SimpleNamespace(cuInit=lambda _: 0, cuDeviceGetCount=giving(cards), cuDriverGetVersion=giving(cuda))
        monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
        return machine.count_gpus()

    monkeypatch.setattr(machine, "_cuda_of_torch", lambda: "13.0")
    assert (count(2, 13000), count(0, 12040)) == (2, 0)
    with pytest.raises(DegasError, match=r"CUDA 12\.4 .* driver 580 or later"):
        count(2, 12040)
