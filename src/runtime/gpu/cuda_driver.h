#pragma once

// The part of CUDA's driver API that Treadle calls. It is declared here so that building needs no toolkit, and
// tests/cuda holds it to cuda.h.

#include <cstddef>
#include <cstdint>

struct CUctx_st;
struct CUmod_st;
struct CUfunc_st;
struct CUstream_st;
struct CUevent_st;
struct CUgraph_st;
struct CUgraphNode_st;
struct CUgraphEdgeData_st;
struct CUuserObject_st;

namespace treadle::cuda {

using Result = unsigned;
using Address = unsigned long long;

constexpr Result kOutOfMemory = 2;
constexpr Result kNoDevice = 100;
constexpr Result kPtxTooNew = 222;
constexpr Result kNotFound = 500;
constexpr unsigned kCapabilityMajor = 75;
constexpr unsigned kCapabilityMinor = 76;
constexpr unsigned kPointerDevice = 9;
constexpr unsigned kNonBlocking = 1;
constexpr unsigned kNoTiming = 2;
constexpr unsigned kRelaxedCapture = 2;
constexpr unsigned kNoDestructorSync = 1;
constexpr unsigned kMoveReference = 1;
constexpr size_t kLegacyStream = 1;

// Our name for each function, its name in the library, and its parameters.
// clang-format off
#define TREADLE_CUDA_FUNCTIONS(F)                                                              \
  F(init, cuInit, unsigned)                                                                    \
  F(error_string, cuGetErrorString, Result, const char**)                                      \
  F(version, cuDriverGetVersion, int*)                                                         \
  F(device_count, cuDeviceGetCount, int*)                                                      \
  F(device, cuDeviceGet, int*, int)                                                            \
  F(attribute, cuDeviceGetAttribute, int*, unsigned, int)                                      \
  F(retain_context, cuDevicePrimaryCtxRetain, CUctx_st**, int)                                 \
  F(current_device, cuCtxGetDevice, int*)                                                      \
  F(push, cuCtxPushCurrent_v2, CUctx_st*)                                                      \
  F(pop, cuCtxPopCurrent_v2, CUctx_st**)                                                       \
  F(load, cuModuleLoadData, CUmod_st**, const void*)                                           \
  F(unload, cuModuleUnload, CUmod_st*)                                                         \
  F(function, cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                        \
  F(allocate, cuMemAlloc_v2, Address*, size_t)                                                 \
  F(free, cuMemFree_v2, Address)                                                               \
  F(pointer_attribute, cuPointerGetAttribute, void*, unsigned, Address)                        \
  F(upload, cuMemcpyHtoDAsync_v2, Address, const void*, size_t, CUstream_st*)                  \
  F(download, cuMemcpyDtoHAsync_v2, void*, Address, size_t, CUstream_st*)                      \
  F(copy, cuMemcpyDtoDAsync_v2, Address, Address, size_t, CUstream_st*)                        \
  F(fill, cuMemsetD8Async, Address, unsigned char, size_t, CUstream_st*)                       \
  F(create_stream, cuStreamCreate, CUstream_st**, unsigned)                                    \
  F(destroy_stream, cuStreamDestroy_v2, CUstream_st*)                                          \
  F(stream_id, cuStreamGetId, CUstream_st*, unsigned long long*)                               \
  F(stream_context, cuStreamGetCtx, CUstream_st*, CUctx_st**)                                  \
  F(wait_for_stream, cuStreamSynchronize, CUstream_st*)                                        \
  F(create_event, cuEventCreate, CUevent_st**, unsigned)                                       \
  F(destroy_event, cuEventDestroy_v2, CUevent_st*)                                             \
  F(record, cuEventRecord, CUevent_st*, CUstream_st*)                                          \
  F(wait_for_event, cuEventSynchronize, CUevent_st*)                                           \
  F(capture_status, cuStreamIsCapturing, CUstream_st*, unsigned*)                              \
  F(swap_capture_mode, cuThreadExchangeStreamCaptureMode, unsigned*)                           \
  F(create_object, cuUserObjectCreate, CUuserObject_st**, void*, void (*)(void*), unsigned,    \
    unsigned)                                                                                  \
  F(give_to_graph, cuGraphRetainUserObject, CUgraph_st*, CUuserObject_st*, unsigned, unsigned) \
  F(launch, cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned,      \
    unsigned, unsigned, CUstream_st*, void**, void**)

// Drivers have these from CUDA 12.3 on. Only a captured call needs them.
#define TREADLE_NEWER_CUDA_FUNCTIONS(F)                                                        \
  F(capture_info, cuStreamGetCaptureInfo_v3, CUstream_st*, unsigned*, uint64_t*, CUgraph_st**, \
    CUgraphNode_st* const**, const CUgraphEdgeData_st**, size_t*)
// clang-format on

}  // namespace treadle::cuda
