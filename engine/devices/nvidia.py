"""Whether NVIDIA's driver is new enough for torch. It answers before it is initialised, and needs no card."""

import ctypes

_FIRST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version


def old_driver(built_for: str | None) -> str | None:
    """What is wrong and what to do, if the driver is too old for that version of CUDA."""
    supported = _supported_cuda()
    if not built_for or not supported or supported[0] >= (needed := int(built_for.partition(".")[0])):
        return None
    driver = f"driver {_FIRST_DRIVER[needed]} or later" if needed in _FIRST_DRIVER else "a newer driver"
    return (
        f"the NVIDIA driver goes up to CUDA {supported[0]}.{supported[1]} but torch was built for CUDA {built_for}; "
        f"install {driver}, or a torch built for CUDA {supported[0]}"
    )


def _supported_cuda() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None
