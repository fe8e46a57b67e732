// A driver for two emulated GPUs, which refuses what NVIDIA's documentation forbids. A stream's work waits until
// something synchronizes with it, so a missing wait shows as a wrong value.
//
// EMULATED_GPUS gives other architectures, as in "70,90", and EMULATED_DRIVER another version, as in "13000".

#include <cuda.h>

#include <bit>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "blocks.h"

// NOLINTBEGIN(readability-identifier-naming): cuda.h names them.
struct CUuserObject_st {
  std::shared_ptr<void> owned;
};

struct CUgraph_st {
  cuuint64_t id = 0;
  bool is_broken = false;
  std::vector<std::function<void()>> work;
  std::vector<std::shared_ptr<void>> objects;
};

struct CUgraphExec_st {
  std::shared_ptr<CUgraph_st> graph;
};

struct CUevent_st {
  unsigned long long stream_id = 0;
  bool is_captured = false;
};

struct CUstream_st {
  CUcontext context = nullptr;
  unsigned long long id = 0;
  std::vector<std::function<void()>> work;
  std::unique_ptr<CUgraph_st> capture;
};

struct CUctx_st {
  int architecture = 0;
  CUstream_st legacy;
};

struct CUfunc_st {
  CUcontext context = nullptr;
  emulation::Kernel kernel;
};

struct CUmod_st {
  std::map<std::string, CUfunc_st> functions;
};
// NOLINTEND(readability-identifier-naming)

namespace {

constexpr size_t kMemory = size_t{4} << 30;
constexpr int kDevices = 2;
/// That of the emulated NVRTC, whose PTX no older driver takes.
constexpr int kToolkit = 13020;

struct Allocation {
  size_t size = 0;
  CUcontext context = nullptr;
};

struct State {
  std::mutex mutex;
  bool is_started = false;
  CUctx_st contexts[kDevices] = {{86, {&contexts[0], 1}}, {90, {&contexts[1], 2}}};
  std::set<CUstream> streams = {&contexts[0].legacy, &contexts[1].legacy};
  unsigned long long last_id = kDevices;
  std::map<CUdeviceptr, Allocation> allocations;
  size_t used = 0;
};

State& state() {
  static State& all = *new State;
  return all;
}

/// Like the real one, it stays usable while a thread's other variables are destroyed.
thread_local CUcontext stack[8];
thread_local size_t depth = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

int driver_version() {
  const char* wanted = std::getenv("EMULATED_DRIVER");
  return wanted ? std::stoi(wanted) : kToolkit;
}

CUcontext context() { return stack[depth - 1]; }
char* on_host(CUdeviceptr address) { return std::bit_cast<char*>(address ^ emulation::kDeviceBit); }

template <class Work>
CUresult in_context(Work work) {
  const std::scoped_lock lock(state().mutex);
  return !state().is_started ? CUDA_ERROR_NOT_INITIALIZED : depth == 0 ? CUDA_ERROR_INVALID_CONTEXT : work();
}

template <class Work>
CUresult on_stream(CUstream handle, Work work) {
  return in_context([&] {
    CUstream stream = !handle || handle == CU_STREAM_LEGACY ? &context()->legacy : handle;
    return state().streams.contains(stream) ? work(*stream) : CUDA_ERROR_INVALID_HANDLE;
  });
}

CUresult break_capture(CUstream_st& stream) {
  stream.capture->is_broken = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult break_captures() {
  CUresult result = CUDA_SUCCESS;
  for (CUstream stream : state().streams) {
    if (stream->capture) result = break_capture(*stream);
  }
  return result;
}

/// For the calls that only a thread in relaxed mode may make during a capture. All captures here are global.
template <class Work>
CUresult unsafely(Work work) {
  return in_context([&] {
    const CUresult result = capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED ? CUDA_SUCCESS : break_captures();
    return result == CUDA_SUCCESS ? work() : result;
  });
}

/// For the calls that a capturing stream does not take in any mode.
template <class Work>
CUresult on_running_stream(CUstream handle, Work work) {
  return on_stream(handle, [&](CUstream_st& stream) { return stream.capture ? break_capture(stream) : work(stream); });
}

CUresult enqueue(CUstream handle, const std::function<bool()>& is_valid, std::function<void()> work) {
  return on_stream(handle, [&](CUstream_st& stream) {
    if (stream.context != context()) return CUDA_ERROR_INVALID_HANDLE;
    if (!is_valid()) return CUDA_ERROR_INVALID_VALUE;
    if (stream.capture && stream.capture->is_broken) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    (stream.capture ? stream.capture->work : stream.work).push_back(std::move(work));
    return CUDA_SUCCESS;
  });
}

CUresult finish(CUstream_st& stream) {
  for (const auto& work : std::exchange(stream.work, {})) work();
  return CUDA_SUCCESS;
}

CUresult finish_context() {
  for (CUstream stream : state().streams) {
    if (stream->context == context()) finish(*stream);
  }
  return CUDA_SUCCESS;
}

CUcontext owner_of(CUdeviceptr address, size_t size) {
  auto found = state().allocations.upper_bound(address);
  if (found == state().allocations.begin()) return nullptr;
  --found;
  return address + size <= found->first + found->second.size ? found->second.context : nullptr;
}

bool holds(CUdeviceptr address, size_t size) { return owner_of(address, size) == context(); }

template <class Value>
CUresult answer(Value* place, std::type_identity_t<Value> value, bool is_valid = true,
                CUresult error = CUDA_ERROR_INVALID_DEVICE) {
  if (!state().is_started) return CUDA_ERROR_NOT_INITIALIZED;
  if (!is_valid) return error;
  *place = value;
  return CUDA_SUCCESS;
}

bool is_device(int number) { return number >= 0 && number < kDevices; }

}  // namespace

CUresult cuInit(unsigned flags) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  if (visible && !*visible) return CUDA_ERROR_NO_DEVICE;
  if (const char* wanted = std::getenv("EMULATED_GPUS")) {
    state().contexts[0].architecture = std::stoi(wanted);
    state().contexts[1].architecture = std::stoi(std::strchr(wanted, ',') + 1);
  }
  state().is_started = true;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = driver_version();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "the emulated driver refuses";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) { return answer(count, kDevices); }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(device, ordinal, is_device(ordinal)); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (!is_device(device)) return CUDA_ERROR_INVALID_DEVICE;
  const int architecture = state().contexts[device].architecture;
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) return answer(value, architecture / 10);
  return answer(value, architecture % 10, attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                CUDA_ERROR_INVALID_VALUE);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* primary, CUdevice device) {
  return is_device(device) ? answer(primary, &state().contexts[device]) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return in_context([&] { return answer(device, static_cast<int>(context() - state().contexts)); });
}

CUresult cuCtxPushCurrent(CUcontext pushed) {
  if (!pushed || depth == std::size(stack)) return CUDA_ERROR_INVALID_CONTEXT;
  return answer(&stack[depth++], pushed);
}

CUresult cuCtxPopCurrent(CUcontext* popped) {
  return in_context([&] { return answer(popped, stack[--depth]); });
}

CUresult cuCtxSynchronize() {
  return in_context(
      [] { return break_captures() == CUDA_SUCCESS ? finish_context() : CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED; });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return unsafely([&] {
    const std::string text = static_cast<const char*>(image);
    const bool is_cubin = text.starts_with("// cubin ");
    if (!is_cubin && !text.starts_with("// ptx ")) return CUDA_ERROR_INVALID_IMAGE;
    const int wanted = std::stoi(text.substr(text.find(' ', 3)));
    const int own = context()->architecture;
    if (wanted > own || (is_cubin && wanted / 10 != own / 10)) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    if (!is_cubin && driver_version() < kToolkit) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    if (driver_version() / 1000 < kToolkit / 1000) return CUDA_ERROR_INVALID_IMAGE;
    auto made = std::make_unique<CUmod_st>();
    for (const auto& [name, kernel] : emulation::compile(text)) made->functions[name] = {context(), kernel};
    return made->functions.empty() ? CUDA_ERROR_INVALID_IMAGE : answer(module, made.release());
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return unsafely([&] {
    delete module;
    return CUDA_SUCCESS;
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return in_context([&] {
    return module->functions.contains(name) ? answer(function, &module->functions.at(name)) : CUDA_ERROR_NOT_FOUND;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return unsafely([&] {
    if (size == 0) return CUDA_ERROR_INVALID_VALUE;
    if (size > kMemory - state().used) return CUDA_ERROR_OUT_OF_MEMORY;
    void* memory = std::memset(std::aligned_alloc(256, (size + 255) / 256 * 256), 0xa5, size);
    *address = std::bit_cast<CUdeviceptr>(memory) | emulation::kDeviceBit;
    state().allocations[*address] = {size, context()};
    state().used += size;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return unsafely([&] {
    finish_context();
    const auto held = state().allocations.extract(address);
    if (!held) return CUDA_ERROR_INVALID_VALUE;
    state().used -= held.mapped().size;
    std::free(std::memset(on_host(address), 0x5a, held.mapped().size));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *total = kMemory;
  return in_context([&] { return answer(free, kMemory - state().used); });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return in_context([&] {
    CUcontext owner = owner_of(address, 1);
    if (!owner || attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) return CUDA_ERROR_INVALID_VALUE;
    return answer(static_cast<int*>(value), static_cast<int>(owner - state().contexts));
  });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return enqueue(stream, [&] { return holds(to, size); }, [=] { std::memcpy(on_host(to), from, size); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return enqueue(stream, [&] { return holds(from, size); }, [=] { std::memcpy(to, on_host(from), size); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return enqueue(
      stream, [&] { return holds(to, size) && holds(from, size); },
      [=] { std::memcpy(on_host(to), on_host(from), size); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  return enqueue(stream, [&] { return holds(to, size); }, [=] { std::memset(on_host(to), value, size); });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return in_context([&] {
    if (flags > CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    return answer(stream, *state().streams.insert(new CUstream_st{context(), ++state().last_id}).first);
  });
}

CUresult cuStreamDestroy(CUstream handle) {
  return on_stream(handle, [&](CUstream_st& stream) {
    if (&stream != handle) return CUDA_ERROR_INVALID_HANDLE;
    finish(stream);
    state().streams.erase(handle);
    delete handle;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamGetId(CUstream handle, unsigned long long* id) {
  return on_running_stream(handle, [&](CUstream_st& stream) { return answer(id, stream.id); });
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext* owner) {
  return on_stream(handle, [&](CUstream_st& stream) { return answer(owner, stream.context); });
}

CUresult cuStreamSynchronize(CUstream handle) {
  const CUresult allowed = unsafely([] { return CUDA_SUCCESS; });
  return allowed == CUDA_SUCCESS ? on_running_stream(handle, finish) : allowed;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return in_context([&] { return answer(event, new CUevent_st); });
}

CUresult cuEventDestroy(CUevent event) {
  return in_context([&] {
    delete event;
    return CUDA_SUCCESS;
  });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  return on_stream(handle, [&](CUstream_st& stream) { return answer(event, {stream.id, stream.capture != nullptr}); });
}

CUresult cuEventSynchronize(CUevent event) {
  return unsafely([&] {
    if (event->is_captured) return CUDA_ERROR_CAPTURED_EVENT;
    for (CUstream stream : state().streams) {
      if (stream->id == event->stream_id) finish(*stream);
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return answer(mode, std::exchange(capture_mode, *mode));
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  return on_stream(handle, [&](CUstream_st& stream) {
    if (&stream != handle || stream.capture) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (mode != CU_STREAM_CAPTURE_MODE_GLOBAL) return CUDA_ERROR_NOT_SUPPORTED;
    stream.capture = std::make_unique<CUgraph_st>(CUgraph_st{++state().last_id});
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  return on_stream(handle, [&](CUstream_st& stream) {
    std::unique_ptr<CUgraph_st> captured = std::move(stream.capture);
    if (!captured) return CUDA_ERROR_ILLEGAL_STATE;
    return captured->is_broken ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : answer(graph, captured.release());
  });
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                const CUgraphNode** /*nodes*/, const CUgraphEdgeData** /*edges*/, size_t* /*count*/) {
  return on_stream(handle, [&](CUstream_st& stream) {
    if (!stream.capture) return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
    if (stream.capture->is_broken) return answer(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
    if (id) *id = stream.capture->id;
    if (graph) *graph = stream.capture.get();
    return answer(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
  });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo(handle, status, nullptr, nullptr, nullptr, nullptr, nullptr);
}

CUresult cuUserObjectCreate(CUuserObject* object, void* pointer, CUhostFn destroy, unsigned count, unsigned flags) {
  if (count != 1 || flags != CU_USER_OBJECT_NO_DESTRUCTOR_SYNC) return CUDA_ERROR_INVALID_VALUE;
  return answer(object, new CUuserObject_st{{pointer, destroy}});
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  if (count != 1 || flags != CU_GRAPH_USER_OBJECT_MOVE) return CUDA_ERROR_NOT_SUPPORTED;
  graph->objects.push_back(std::unique_ptr<CUuserObject_st>(object)->owned);
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long /*flags*/) {
  return answer(executable, new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)});
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  const auto replay = [graph = executable->graph] {
    for (const auto& work : graph->work) work();
  };
  return enqueue(stream, [] { return true; }, replay);
}

// The objects are destroyed under the lock, so one that called the driver would hang.
CUresult cuGraphDestroy(CUgraph graph) {
  return in_context([&] {
    delete graph;
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  return in_context([&] {
    delete executable;
    return CUDA_SUCCESS;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void** parameters,
                        void** extra) {
  const emulation::Kernel kernel = function->kernel;
  std::vector<uint64_t> arguments(kernel.parameters);
  for (uint64_t& argument : arguments) argument = *static_cast<uint64_t*>(*parameters++);
  const auto is_valid = [&] {
    const bool is_flat = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1 && shared_bytes == 0 && !extra;
    return is_flat && function->context == context() && blocks >= 1 && blocks <= INT32_MAX && threads >= 1 &&
           threads <= std::min(kernel.most_threads, 1024U) && 8 * arguments.size() <= 4096;
  };
  return enqueue(stream, is_valid,
                 [=] { emulation::run_grid(blocks, threads, [&] { kernel.call(arguments.data()); }); });
}
