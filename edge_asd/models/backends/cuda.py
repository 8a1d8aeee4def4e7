"""ctypes bindings for the subset of the CUDA driver API that running a TensorRT engine requires.

The driver is installed wherever there is an NVIDIA GPU, so an offline device needs no additional package.
"""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

from edge_asd.errors import EdgeAsdError

GPU_BATCH_SIZE = 16
_BLOCKING_SYNC = 4  # CU_CTX_SCHED_BLOCKING_SYNC: the default busy-waits on a core.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


class GpuError(EdgeAsdError):
    """A GPU backend is unusable. The message is a clause, for use inside a longer message."""


class BackendNotInstalledError(GpuError):
    """A driver or library that the backend requires is missing."""


class BrokenInstallationError(BackendNotInstalledError):
    """The backend is installed, so presumably intended, but it is incomplete or too old."""


class CudaDevice:
    """A CUDA stream on device 0, with named device buffers. Not thread-safe."""

    def __init__(self) -> None:
        self._buffers: dict[str, tuple[c_uint64, int]] = {}
        self._context, self._stream = c_void_p(), c_void_p()
        try:
            self._driver = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise BackendNotInstalledError("NVIDIA's driver (libcuda.so.1) is not installed") from None
        device, major, minor, name = c_int(), c_int(), c_int(), ctypes.create_string_buffer(256)
        self._call_driver("cuInit", 0)
        self._call_driver("cuDeviceGet", byref(device), 0)
        self._call_driver("cuDeviceGetName", name, len(name), device)
        self._call_driver("cuDeviceGetAttribute", byref(major), _CAPABILITY_MAJOR, device)
        self._call_driver("cuDeviceGetAttribute", byref(minor), _CAPABILITY_MINOR, device)
        self.name = f"{name.value.decode()} (sm_{major.value}{minor.value})"
        self._call_driver("cuDevicePrimaryCtxSetFlags_v2", device, _BLOCKING_SYNC)
        # TensorRT uses the primary context.
        self._call_driver("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.activate_context()
        self._call_driver("cuStreamCreate", byref(self._stream), 0)
        self.stream = self._stream.value

    def activate_context(self) -> None:
        """Make the CUDA context current in the calling thread."""
        self._call_driver("cuCtxSetCurrent", self._context)

    def allocate_buffer(self, name: str, size_bytes: int) -> int:
        """Return the address of a device buffer of at least `size_bytes`, reused for the same `name`."""
        if name in self._buffers and self._buffers[name][1] < size_bytes:
            self._call_driver("cuMemFree_v2", self._buffers.pop(name)[0])
        if name not in self._buffers:
            address = c_uint64()
            self._call_driver("cuMemAlloc_v2", byref(address), c_size_t(size_bytes))
            self._buffers[name] = address, size_bytes
        return self._buffers[name][0].value

    def upload_array(self, name: str, array: np.ndarray) -> int:
        """Copy a contiguous array to the buffer `name`, and return its device address."""
        address = self.allocate_buffer(name, array.nbytes)
        self._call_driver("cuMemcpyHtoDAsync_v2", c_uint64(address), *self._get_copy_arguments(array))
        return address

    def download_array(self, name: str, array: np.ndarray) -> None:
        """Synchronize the stream, then copy the buffer `name` into a contiguous array."""
        destination, size_bytes, stream = self._get_copy_arguments(array)
        self._call_driver("cuStreamSynchronize", stream)
        self._call_driver("cuMemcpyDtoH_v2", destination, self._buffers[name][0], size_bytes)

    def _get_copy_arguments(self, array: np.ndarray) -> tuple[c_void_p, c_size_t, c_void_p]:
        return c_void_p(array.ctypes.data), c_size_t(array.nbytes), self._stream

    def _call_driver(self, function: str, *arguments: Any) -> None:
        if status := getattr(self._driver, function)(*arguments):
            message = c_char_p()
            self._driver.cuGetErrorString(status, byref(message))
            raise GpuError(f"CUDA error: {(message.value or b'error').decode()} ({function}, {status})")

    def __del__(self) -> None:
        if self._stream:
            self._driver.cuCtxSetCurrent(self._context)
            for address, _ in self._buffers.values():
                self._driver.cuMemFree_v2(address)
            self._driver.cuStreamDestroy_v2(self._stream)
