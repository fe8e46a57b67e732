"""ONNX Runtime's enums, with its numbers."""

import enum


class GraphOptimizationLevel(enum.IntEnum):
    """Treadle optimizes in the same way at every level."""

    __module__ = "treadle"
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    """For `SessionOptions.execution_mode`, which has no effect."""

    __module__ = "treadle"
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(enum.IntEnum):
    """For `SessionOptions.execution_order`, which has no effect."""

    __module__ = "treadle"
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class OrtExecutionProviderDevicePolicy(enum.IntEnum):
    """Every policy chooses the CPU."""

    __module__ = "treadle"
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


class OrtAllocatorType(enum.IntEnum):
    """For an `OrtMemoryInfo`."""

    __module__ = "treadle"
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(enum.IntEnum):
    """For an `OrtMemoryInfo`."""

    __module__ = "treadle"
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0
