// Each GPU is used through its primary context, which PyTorch and the runtime API share. That is current only during a
// driver call, so the caller's own context is left as it was.
//
// Any thread may be capturing a CUDA graph, and there is no way to ask. Waiting for the whole context would break such
// a capture, so nothing here does.

#include <algorithm>
#include <bit>

#include "runtime/gpu/cuda_driver.h"
#include "runtime/gpu/gpu.h"
#include "support/dynamic_library.h"
#include "support/text.h"

namespace treadle {
namespace cuda {
namespace {

constexpr const char* kLibrary = "libcuda.so.1";

struct Driver {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TREADLE_DECLARE(name, symbol, ...) Result (*name)(__VA_ARGS__) = nullptr;
  TREADLE_CUDA_FUNCTIONS(TREADLE_DECLARE)
  TREADLE_NEWER_CUDA_FUNCTIONS(TREADLE_DECLARE)
#undef TREADLE_DECLARE

  void check(Result result, const char* action) const {
    if (result == 0) return;
    const char* text = nullptr;
    if (error_string(result, &text) != 0) text = "an unknown error";
    fail("CUDA cannot {}: {} ({})", action, text, result);
  }
};

Driver load_driver() {
  void* library = dlopen(kLibrary, RTLD_NOW | RTLD_LOCAL);
  if (!library) fail("the model runs on CUDA, but there is no NVIDIA driver ({})", dlerror());
  Driver loaded;
#define TREADLE_FIND(name, symbol, ...) find_function(library, "the NVIDIA driver", #symbol, loaded.name);
  TREADLE_CUDA_FUNCTIONS(TREADLE_FIND)
#undef TREADLE_FIND
#define TREADLE_FIND(name, symbol, ...) loaded.name = reinterpret_cast<decltype(loaded.name)>(dlsym(library, #symbol));
  TREADLE_NEWER_CUDA_FUNCTIONS(TREADLE_FIND)
#undef TREADLE_FIND
  const Result started = loaded.init(0);
  if (started == kNoDevice) fail("the model runs on CUDA, but the NVIDIA driver finds no GPU");
  loaded.check(started, "start");
  return loaded;
}

const Driver& driver() {
  static const Driver loaded = load_driver();
  return loaded;
}

void check(Result result, const char* action) { driver().check(result, action); }

int device_count() {
  int count = 0;
  check(driver().device_count(&count), "count its GPUs");
  return count;
}

int device_numbered(int ordinal) {
  if (ordinal < 0 || ordinal >= device_count()) fail("CUDA has no GPU number {}; it has {}", ordinal, device_count());
  int device = 0;
  check(driver().device(&device, ordinal), "find the GPU");
  return device;
}

int architecture_of(int ordinal) {
  const auto get = [&](unsigned attribute) {
    int value = 0;
    check(driver().attribute(&value, attribute, device_numbered(ordinal)), "describe the GPU");
    return value;
  };
  return (get(kCapabilityMajor) * 10) + get(kCapabilityMinor);
}

/// That of the calling thread's context, or else the first.
int current_ordinal() {
  int device = 0;
  if (driver().current_device(&device) != 0) return 0;
  for (int ordinal = 1; ordinal < device_count(); ++ordinal) {
    if (device_numbered(ordinal) == device) return ordinal;
  }
  return 0;
}

/// It is never released, since results may outlive everything else.
CUctx_st* primary_context(int ordinal) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, CUctx_st*>;
  const std::scoped_lock lock(mutex);
  CUctx_st*& context = contexts[ordinal];
  if (!context) check(driver().retain_context(&context, device_numbered(ordinal)), "open the GPU");
  return context;
}

template <class Call>
Result in_context(void* context, Call call) {
  if (const Result pushed = driver().push(static_cast<CUctx_st*>(context))) return pushed;
  const Result result = call();
  CUctx_st* popped = nullptr;
  driver().pop(&popped);
  return result;
}

/// For what is no part of a stream's work, such as an allocation. In a thread's usual mode, that breaks captures.
template <class Call>
Result outside_captures(void* context, Call call) {
  return in_context(context, [&] {
    unsigned mode = kRelaxedCapture;
    driver().swap_capture_mode(&mode);
    const Result result = call();
    driver().swap_capture_mode(&mode);
    return result;
  });
}

/// What cannot be freed at once, and waits for the next call that is not captured.
class Garbage {
 public:
  static Garbage& all() {
    static Garbage& garbage = *new Garbage;
    return garbage;
  }

  /// Freeing waits for the GPU, so it is put off while a capture may be under way.
  void dispose(const std::function<void()>& free) {
    std::unique_lock lock(mutex_);
    if (may_be_capturing_) return waiting_.push_back(free);
    lock.unlock();
    free();
  }

  void put_off(std::function<void()> free) {
    const std::scoped_lock lock(mutex_);
    waiting_.push_back(std::move(free));
  }

  void note_call(bool is_captured) {
    std::vector<std::function<void()>> due;
    {
      const std::scoped_lock lock(mutex_);
      may_be_capturing_ = is_captured;
      if (!is_captured) due.swap(waiting_);
    }
    for (const auto& free : due) free();
  }

 private:
  std::mutex mutex_;
  bool may_be_capturing_ = false;
  std::vector<std::function<void()>> waiting_;
};

/// A failure has nowhere to go, and the next call will meet it too.
template <class Call>
void release(void* context, Call call) {
  if (!has_inherited_gpu()) Garbage::all().dispose([=] { outside_captures(context, call); });
}

struct Capture {
  uint64_t id = 0;
  CUgraph_st* graph = nullptr;
};

Capture capture_at(const Site& site) {
  if (!driver().capture_info) fail("to capture a call in a CUDA graph, the driver must be for CUDA 12.3 or later");
  Capture capture;
  unsigned status = 0;
  const auto ask = [&] {
    return driver().capture_info(static_cast<CUstream_st*>(site.stream), &status, &capture.id, &capture.graph, nullptr,
                                 nullptr, nullptr);
  };
  check(in_context(site.context, ask), "use the stream");
  if (!capture.graph) fail("the capture of the stream's CUDA graph has failed before this call");
  return capture;
}

/// Keeps something alive for as long as the graph that is being captured can be launched.
void keep_with_graph(const Site& site, std::shared_ptr<void> kept) {
  CUgraph_st* graph = capture_at(site).graph;
  // The driver runs this on a thread of its own, which must not call it back.
  const auto drop = [](void* own) {
    Garbage::all().put_off([own] { delete static_cast<std::shared_ptr<void>*>(own); });
  };
  const auto attach = [&] {
    CUuserObject_st* object = nullptr;
    const Result made =
        driver().create_object(&object, new std::shared_ptr<void>(std::move(kept)), drop, 1, kNoDestructorSync);
    return made != 0 ? made : driver().give_to_graph(graph, object, 1, kMoveReference);
  };
  check(outside_captures(site.context, attach), "keep memory for a graph");
}

Address address_of(const void* pointer) { return std::bit_cast<Address>(pointer); }

/// A cubin runs on later minor versions of its architecture, and PTX on all later ones.
const GpuCode& code_for(const Signature& signature, int architecture) {
  const GpuCode* best = nullptr;
  const auto rank = [](const GpuCode& code) { return std::pair(code.form == GpuCode::kCubin, code.architecture); };
  for (const GpuCode& code : signature.gpu_code) {
    const bool runs =
        code.architecture <= architecture &&
        (code.form == GpuCode::kPtx || (code.form == GpuCode::kCubin && code.architecture / 10 == architecture / 10));
    if (runs && (!best || rank(code) > rank(*best))) best = &code;
  }
  if (!best) fail("the model has no code for this GPU; compile it for the target cuda+sm_{}", architecture);
  return *best;
}

void check_loaded(Result result, int architecture) {
  if (result == 0) return;
  const int version = cuda_driver_version();
  const std::string driver_name =
      fmt::format("this driver, which is for CUDA {}.{}", version / 1000, version % 1000 / 10);
  if (result == kPtxTooNew) {
    fail(
        "the model has only PTX for this GPU, from a toolkit that is newer than {}; compile it for the target "
        "cuda+sm_{}, or update the driver",
        driver_name, architecture);
  }
  check(result, ("load the model's code with " + driver_name).c_str());
}

class Program : public GpuProgram {
 public:
  Program(const Site& site, const Signature& signature) : GpuProgram(signature.gpu_kernels) {
    if (kernels.empty()) return;
    const int architecture = architecture_of(site.device.id);
    for (const std::string& image : code_for(signature, architecture).modules) {
      CUmod_st* module = nullptr;
      check_loaded(outside_captures(site.context, [&] { return driver().load(&module, image.c_str()); }), architecture);
      modules_.emplace_back(module, [context = site.context](CUmod_st* own) {
        release(context, [own] { return driver().unload(own); });
      });
    }
    for (const GpuKernel& kernel : kernels) {
      CUfunc_st*& function = functions.emplace_back();
      Result result = kNotFound;
      for (size_t i = 0; i < modules_.size() && result == kNotFound; ++i)
        result = outside_captures(site.context,
                                  [&] { return driver().function(&function, modules_[i].get(), kernel.name.c_str()); });
      check(result, "load a kernel");
    }
  }

  std::unique_ptr<Queue> open(const Site& site) override;

  std::vector<CUfunc_st*> functions;

 private:
  std::vector<std::shared_ptr<CUmod_st>> modules_;
};

class Stream : public Queue {
 public:
  Stream(const Program& program, const Site& site)
      : program_(program), site_(site), stream_(static_cast<CUstream_st*>(site.stream)) {
    if (site.is_capturing) keep_with_graph(site, std::const_pointer_cast<GpuProgram>(program.shared_from_this()));
    CUevent_st* event = nullptr;
    check(outside_captures(site.context, [&] { return driver().create_event(&event, kNoTiming); }), "create an event");
    end_.reset(event, [context = site.context](CUevent_st* own) {
      release(context, [own] { return driver().destroy_event(own); });
    });
    if (stream_) return;
    check(outside_captures(site.context, [&] { return driver().create_stream(&stream_, kNonBlocking); }),
          "create a stream");
  }

  /// The program may be unloaded next, so its kernels must have ended.
  ~Stream() override {
    // Work is left over only if a call is failing just now, so the caller's stream still exists.
    if (!is_submitted_ && !has_inherited_gpu()) mark_end();
    release(site_.context, [event = end_.get()] { return driver().wait_for_event(event); });
    if (!site_.stream) release(site_.context, [own = stream_] { return driver().destroy_stream(own); });
  }

  Bytes allocate(int64_t size) override {
    Address address = 0;
    const Result result =
        outside_captures(site_.context, [&] { return driver().allocate(&address, std::max<int64_t>(size, 1)); });
    if (result == kOutOfMemory) fail("out of memory: the GPU has no room for {} more bytes", size);
    check(result, "allocate memory");
    const auto free = [context = site_.context](char* own) {
      // The driver first waits for the work that is queued.
      release(context, [own] { return driver().free(address_of(own)); });
    };
    const std::shared_ptr<char> memory(std::bit_cast<char*>(address), free);
    if (site_.is_capturing) keep_with_graph(site_, memory);
    return {memory, size};
  }

  Bytes borrow(const TensorView& array) override {
    int ordinal = -1;
    in_context(site_.context,
               [&] { return driver().pointer_attribute(&ordinal, kPointerDevice, address_of(array.data)); });
    if (ordinal != site_.device.id) fail("its data is not in the memory of CUDA's GPU {}", site_.device.id);
    return {{std::shared_ptr<char>(), static_cast<char*>(array.data)}, array.bytes()};
  }

  void* handle_of(void* address) override { return address; }

  void copy(void* to, const void* from, int64_t size, abi::Direction direction) override {
    if (direction != abi::kOnDevice) {
      require_uncaptured(site_,
                         "copies to or from the host: for an array or a kernel on the CPU, a shape that depends "
                         "on data, or a check of indices");
    }
    call("copy memory", [&] {
      if (direction == abi::kToDevice) return driver().upload(address_of(to), from, size, stream_);
      if (direction == abi::kToHost) return driver().download(to, address_of(from), size, stream_);
      return driver().copy(address_of(to), address_of(from), size, stream_);
    });
    if (direction != abi::kOnDevice) submit(true);
  }

  void clear(void* to, int64_t size) override {
    call("clear memory", [&] { return driver().fill(address_of(to), 0, size, stream_); });
  }

  void launch(size_t kernel, int64_t blocks, const int64_t* arguments) override {
    const GpuKernel& info = program_.kernels[kernel];
    pointers_.resize(info.parameters.size());
    for (void*& pointer : pointers_) pointer = const_cast<int64_t*>(arguments++);
    call("launch a kernel", [&] {
      return driver().launch(program_.functions[kernel], blocks, 1, 1, info.threads, 1, 1, 0, stream_, pointers_.data(),
                             nullptr);
    });
  }

  void submit(bool waits) override {
    if (waits) require_uncaptured(site_, "waits for the GPU, as it must for a timeout");
    const auto wait = [&] { return driver().wait_for_stream(stream_); };
    check(waits ? outside_captures(site_.context, wait) : mark_end(), "finish the model's work");
    is_submitted_ = true;
  }

  std::function<void()> waiter() const override {
    return [context = site_.context, event = end_] {
      enter_gpu();
      check(outside_captures(context, [&] { return driver().wait_for_event(event.get()); }), "finish the model's work");
    };
  }

 private:
  /// A graph keeps what it uses alive by itself.
  Result mark_end() const {
    return site_.is_capturing ? 0 : in_context(site_.context, [&] { return driver().record(end_.get(), stream_); });
  }

  template <class Call>
  void call(const char* action, Call work) {
    is_submitted_ = false;
    check(in_context(site_.context, work), action);
  }

  const Program& program_;
  Site site_;
  CUstream_st* stream_;
  std::shared_ptr<CUevent_st> end_;  ///< Follows the work that has been submitted.
  bool is_submitted_ = true;
  std::vector<void*> pointers_;
};

std::unique_ptr<Queue> Program::open(const Site& site) { return std::make_unique<Stream>(*this, site); }

}  // namespace
}  // namespace cuda

Site locate_cuda(const TensorView* array, void* stream) {
  using namespace cuda;
  const int ordinal = array ? array->device.id : current_ordinal();
  Site site{{DeviceKind::Cuda, ordinal},
            primary_context(ordinal),
            array && !stream ? std::bit_cast<void*>(kLegacyStream) : stream};
  if (!site.stream) {
    Garbage::all().note_call(false);
    return site;
  }
  auto* own = static_cast<CUstream_st*>(site.stream);
  CUctx_st* context = nullptr;
  unsigned long long id = 0;
  unsigned status = 0;
  check(in_context(site.context, [&] { return driver().capture_status(own, &status); }), "use the stream");
  Garbage::all().note_call(status != 0);
  // To ask a stream for its id would break its capture.
  if (status != 0) {
    site.stream_id = capture_at(site).id;
    site.is_capturing = true;
    return site;
  }
  check(in_context(site.context, [&] { return driver().stream_context(own, &context); }), "use the stream");
  if (context != site.context) fail("the stream does not belong to the primary context of CUDA's GPU {}", ordinal);
  check(in_context(site.context, [&] { return driver().stream_id(own, &id); }), "use the stream");
  site.stream_id = id;
  return site;
}

std::shared_ptr<GpuProgram> load_cuda(const Site& site, const Signature& signature) {
  return std::make_shared<cuda::Program>(site, signature);
}

/// It does not start the driver, so a process that only compiles can still fork.
int cuda_driver_version() {
  void* library = dlopen(cuda::kLibrary, RTLD_NOW | RTLD_LOCAL);
  decltype(cuda::Driver::version) ask = nullptr;
  if (library) find_function(library, "the NVIDIA driver", "cuDriverGetVersion", ask);
  int version = 0;
  return ask && ask(&version) == 0 ? version : 0;
}

std::vector<int> cuda_architectures() {
  std::vector<int> found;
  try {
    if (has_inherited_gpu()) return {};
    const int count = cuda::device_count();
    enter_gpu();
    for (int ordinal = 0; ordinal < count; ++ordinal) found.push_back(cuda::architecture_of(ordinal));
  } catch (const Error&) {
    return {};
  }
  return found;
}

}  // namespace treadle
