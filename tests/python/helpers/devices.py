"""A caller's own arrays and streams on a GPU, made through ctypes. They meet Treadle only through DLPack."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
from ctypes import POINTER, byref, c_int, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np
from treadle._compiling.options import Options

IS_EMULATED = "tests/cuda" in os.environ.get("CUDA_HOME", "")
CODES = {"i": 0, "u": 1, "f": 2, "b": 6}


class Managed(ctypes.Structure):
    """DLManagedTensor."""

    _fields_ = (
        *[("data", c_void_p), ("kind", c_int32), ("id", c_int32), ("ndim", c_int32)],
        *[("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)],
        *[("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("offset", c_uint64)],
        *[("owner", c_void_p), ("deleter", c_void_p)],
    )


new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
open_capsule = ctypes.PYFUNCTYPE(POINTER(Managed), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
NAME = b"dltensor"


class Array:
    def __init__(self, gpu, array, offset):
        dtype, sizes = array.dtype, (c_int64 * array.ndim)(*array.shape)
        data = gpu.allocate(offset + array.nbytes + 1)
        self.managed = Managed(data, gpu.kind, gpu.number, array.ndim, CODES[dtype.kind], 8 * dtype.itemsize, 1, sizes)
        self.managed.offset, self.streams = offset, []

    def __dlpack_device__(self):
        return self.managed.kind, self.managed.id

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return new_capsule(byref(self.managed), NAME, None)


class Gpu:
    """Its memory and streams are never freed."""

    def put(self, array, offset=0, stream=None):
        """With a stream, the copy is only queued."""
        made = Array(self, array, offset)
        made.source = np.array(array, order="C")
        self.copy(made.managed, made.source, True, stream or self.stream)
        if not stream:
            self.wait(self.stream)
        return made

    def get(self, array, stream=None):
        stream = stream or self.stream
        capsule = array.__dlpack__(stream=stream) if self.kind == Cuda.kind else array.__dlpack__()
        tensor = open_capsule(capsule, NAME).contents
        assert (tensor.kind, tensor.id) == (self.kind, self.number)
        kind = next(kind for kind, code in CODES.items() if code == tensor.code)
        result = np.empty(tensor.shape[: tensor.ndim], f"{kind}{tensor.bits // 8}")
        self.copy(tensor, result, False, stream)
        self.wait(stream)
        return result


class Cuda(Gpu):
    kind = 2

    def __init__(self, number):
        self.number, self._driver, self._context, device = number, ctypes.CDLL("libcuda.so.1"), c_void_p(), c_int()
        assert self._driver.cuInit(0) == self._driver.cuDeviceGet(byref(device), number) == 0
        assert self._driver.cuDevicePrimaryCtxRetain(byref(self._context), device) == 0
        self.stream = self.new_stream()

    def call(self, name, *arguments):
        assert self._driver.cuCtxPushCurrent_v2(self._context) == 0
        status = getattr(self._driver, name)(*arguments)
        assert self._driver.cuCtxPopCurrent_v2(byref(c_void_p())) == 0
        assert status == 0, name

    def count(self):
        self.call("cuDeviceGetCount", byref(count := c_int()))
        return count.value

    def has_context(self):
        return self._driver.cuCtxGetDevice(byref(c_int())) == 0

    def free_bytes(self):
        self.call("cuMemGetInfo_v2", byref(free := c_size_t()), byref(c_size_t()))
        return free.value

    def new_stream(self):
        self.call("cuStreamCreate", byref(stream := c_void_p()), 1)
        return stream.value

    def allocate(self, size):
        self.call("cuMemAlloc_v2", byref(address := c_void_p()), c_size_t(size))
        return address.value

    def copy(self, tensor, array, is_upload, stream):
        ends = c_void_p((tensor.data or 0) + tensor.offset), c_void_p(array.ctypes.data)
        name, ends = ("cuMemcpyHtoDAsync_v2", ends) if is_upload else ("cuMemcpyDtoHAsync_v2", ends[::-1])
        if array.size:
            self.call(name, *ends, c_size_t(array.nbytes), c_void_p(stream))

    def wait(self, stream):
        self.call("cuStreamSynchronize", c_void_p(stream))

    @contextlib.contextmanager
    def capturing(self, stream):
        """In the strictest mode. Afterwards, what it gives holds the handle of the graph, ready to launch."""
        executable, graph = c_void_p(), c_void_p()
        self.call("cuStreamBeginCapture_v2", c_void_p(stream), 0)
        try:
            yield executable
        finally:
            self.call("cuStreamEndCapture", c_void_p(stream), byref(graph))
            self.call("cuGraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))
            self.call("cuGraphDestroy", graph)

    def replay(self, executable):
        self.call("cuGraphLaunch", executable, c_void_p(self.stream))
        self.wait(self.stream)

    def overwrite(self, array, values):
        self.copy(array.managed, values, True, self.stream)
        self.wait(self.stream)


class OpenCl(Gpu):
    """Each has a context of its own."""

    kind, number = 4, 0

    def __init__(self):
        self._api, platform, self._device = ctypes.CDLL("libOpenCL.so.1"), c_void_p(), c_void_p()
        assert self._api.clGetPlatformIDs(1, byref(platform), None) == 0
        assert self._api.clGetDeviceIDs(platform, c_uint64(0xFFFFFFFF), 1, byref(self._device), None) == 0
        self._context = c_void_p(self._create("clCreateContext", None, 1, byref(self._device), None, None))
        self.stream = self.new_stream()

    def _create(self, name, *arguments):
        function = getattr(self._api, name)
        function.restype = c_void_p
        made = function(*arguments, byref(status := c_int()))
        assert status.value == 0, name
        return made

    def new_stream(self, properties=0):
        return self._create("clCreateCommandQueue", self._context, self._device, c_uint64(properties))

    def allocate(self, size):
        return self._create("clCreateBuffer", self._context, c_uint64(1), c_size_t(size), None)

    def copy(self, tensor, array, is_upload, stream):
        function = self._api.clEnqueueWriteBuffer if is_upload else self._api.clEnqueueReadBuffer
        place = c_void_p(tensor.data), 0, c_size_t(tensor.offset), c_size_t(array.nbytes)
        assert not array.size or function(c_void_p(stream), *place, c_void_p(array.ctypes.data), 0, None, None) == 0

    def wait(self, stream):
        assert self._api.clFinish(c_void_p(stream)) == 0


def source_of(graph, target, **options):
    return graph._graph.show(Options(target, **options).for_compiler()[0], "gpu")


def devices_used(model, *arrays):
    feeds = {info.name: array for info, array in zip(model.inputs, arrays, strict=True)}
    return {row.device for row in model.profile(feeds, runs=1)}


def failure_in_new_process(target, statement="model([1.0])", **environment):
    program = f"""if True:
        import os, treadle as td
        x = td.input("x", (1,))
        try:
            model = td.compile(td.Graph([x], [x + 1]), target="{target}")
            {statement}
        except td.Error as error:
            print(error, flush=True)
    """
    return subprocess.check_output([sys.executable, "-c", program], text=True, env=os.environ | environment)


@functools.cache
def device_for(target):
    return Cuda(0) if target == "cuda" else OpenCl()
