"""The parts of the report, in the order in which they run."""

from typing import NamedTuple


class Section(NamedTuple):
    title: str
    function: str  # takes the device, the scale, and a function to say each finding to
    weight: int  # its share of the time; what it does not use goes to those after it


SECTIONS = {
    "machine": Section("Machine", "machine:describe", 6),
    "moondream": Section("Moondream 2", "models:moondream", 15),
    "llama": Section("Llama 8B", "models:llama", 13),
    "layout-checks": Section("Checks of the quantized layouts", "layout_checks:run", 6),
    "quantized": Section("Llama 8B, quantized", "quantized:models", 14),
    "drafts": Section("Verifying drafts", "models:drafts", 6),
    "profiler": Section("The bubble, by torch.profiler", "profiler:compare", 5),
    "kernels": Section("Kernels", "kernels:compare", 9),
    "layouts": Section("Quantized layouts", "quantized:layouts", 6),
    "tests": Section("Tests of the engine", "tests:run", 8),
    "kernel-tests": Section("Tests of the kernels", "tests:run_kernels", 7),
}
