"""One kernel as a program under qemu. It is sent a call's tasks and tensors, and sends the tensors back."""

import struct
import subprocess
import tempfile
from pathlib import Path
from string import Template

import numpy as np
import torch
from llvmlite import binding

from engine.kernels.cpu.tape import word_of
from tests.engine.kernels.emulation.processors import tools

# A function that makes the system call named by its fourth argument, and the numbers of read, write and exit.
SYSTEM_CALLS = {
    "aarch64": ("e80303aa 010000d4 c0035fd6", 63, 64, 93),  # mov x8, x3; svc 0; ret
    "x86_64": ("4889c8 0f05 c3", 0, 1, 60),  # mov rax, rcx; syscall; ret
}
ARENA_BYTES, CACHE_LINE = 1 << 28, 64


def code_of(compiled):
    """The optimised module, and the target machine that Numba made it for."""
    return compiled._library._get_module_for_linking().clone(), compiled._library.codegen._tm


class Guest:
    def __init__(self, processor, compiled, words):
        (linker, qemu), (module, machine) = tools(processor), code_of(compiled)
        driver = binding.parse_assembly(_driver(processor, compiled.native_name, words))
        driver.triple, driver.data_layout = module.triple, module.data_layout
        with tempfile.TemporaryDirectory() as folder:
            for name, each in {"kernel.o": module, "driver.o": driver}.items():
                Path(folder, name).write_bytes(machine.emit_object(each))
            # What is unresolved is Python's, for exceptions that no kernel raises.
            link = [linker, "--unresolved-symbols=ignore-all", "kernel.o", "driver.o", "-o", "guest"]
            subprocess.run(link, cwd=folder, check=True)
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self._process = subprocess.Popen([qemu, "-cpu", processor.qemu, "guest"], cwd=folder, **pipes)
            self._arena = self._answer()

    def run(self, tasks, arguments):
        """Each task is the whole numbers that come before the arguments."""
        storages = {each.untyped_storage().data_ptr(): _bytes_of(each) for each in arguments if _has_values(each)}
        size, places = 8 * len(tasks) * (len(tasks[0]) + len(arguments)), {}
        for address, storage in storages.items():
            places[address] = size + (address - size) % CACHE_LINE
            size = places[address] + len(storage)
        assert size <= ARENA_BYTES

        def word(argument):
            if not _has_values(argument):
                return word_of(argument)
            address = argument.untyped_storage().data_ptr()
            return word_of(argument) - address + places[address] + self._arena

        image, words = np.zeros(size, np.uint8), list(map(word, arguments))
        table = np.array([[*task, *words] for task in tasks], np.int64).view(np.uint8).ravel()
        image[: len(table)] = table
        for address, storage in storages.items():
            image[places[address] :][: len(storage)] = storage
        self._send(struct.pack("2q", size, len(tasks)) + image.tobytes())
        self._answer()
        image = np.frombuffer(self._read(size), np.uint8)
        for address, storage in storages.items():
            storage[:] = image[places[address] :][: len(storage)]

    def close(self):
        self._process.communicate()

    def _answer(self):
        """Until it comes, the guest may ask for logarithms."""
        while (message := self._read(16))[0]:
            with np.errstate(all="ignore"):
                self._send(np.log(np.frombuffer(message[8:])).tobytes())
        return struct.unpack("2q", message)[1]

    def _send(self, data):
        self._process.stdin.write(data)
        self._process.stdin.flush()

    def _read(self, size):
        data = self._process.stdout.read(size)
        assert len(data) == size, f"qemu ended with {self._process.wait()}"
        return data


def _driver(processor, kernel, words):
    code, read, write, leave = SYSTEM_CALLS[processor.architecture]
    code, load = bytes.fromhex(code), "%at{0} = getelementptr i64, ptr %line, i64 {0}\n%word{0} = load i64, ptr %at{0}"
    return Template(Path(__file__).with_name("guest.ll").read_text()).substitute(
        ARENA_BYTES=ARENA_BYTES,
        CODE="".join(f"\\{byte:02x}" for byte in code),
        CODE_BYTES=len(code),
        READ=read,
        WRITE=write,
        EXIT=leave,
        KERNEL=kernel,
        WORDS=words,
        PARAMETERS=", ".join(["i64"] * words),
        LOADS="\n".join(map(load.format, range(words))),
        ARGUMENTS=", ".join(f"i64 %word{index}" for index in range(words)),
    )


def _has_values(argument):
    return isinstance(argument, torch.Tensor) and argument.numel() > 0


def _bytes_of(tensor):
    return torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
