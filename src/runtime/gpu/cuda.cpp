// Each GPU is used through its primary context, which PyTorch and the runtime API share. That is current only during a
// driver call, so the caller's own context is left as it was.

#include <algorithm>
#include <bit>

#include "runtime/gpu/cuda_driver.h"
#include "runtime/gpu/gpu.h"
#include "support/dynamic_library.h"
#include "support/text.h"

namespace treadle {
namespace cuda {
namespace {

struct Driver {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TREADLE_DECLARE(name, symbol, ...) Result (*name)(__VA_ARGS__) = nullptr;
  TREADLE_CUDA_FUNCTIONS(TREADLE_DECLARE)
#undef TREADLE_DECLARE

  void check(Result result, const char* action) const {
    if (result == 0) return;
    const char* text = nullptr;
    if (error_string(result, &text) != 0) text = "an unknown error";
    fail("CUDA cannot {}: {} ({})", action, text, result);
  }
};

Driver load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) fail("the model runs on CUDA, but there is no NVIDIA driver ({})", dlerror());
  Driver loaded;
#define TREADLE_FIND(name, symbol, ...) find_function(library, "the NVIDIA driver", #symbol, loaded.name);
  TREADLE_CUDA_FUNCTIONS(TREADLE_FIND)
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

/// Frees something that queued work may still use. A failure has nowhere to go, and the next call will meet it too.
template <class Call>
void release(void* context, Call call) {
  if (has_inherited_gpu()) return;
  in_context(context, [&] {
    driver().wait_for_context();
    return call();
  });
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

class Program : public GpuProgram {
 public:
  Program(const Site& site, const Signature& signature) : GpuProgram(signature.gpu_kernels) {
    if (kernels.empty()) return;
    for (const std::string& image : code_for(signature, architecture_of(site.device.id)).modules) {
      CUmod_st* module = nullptr;
      check(in_context(site.context, [&] { return driver().load(&module, image.c_str()); }), "load the model's code");
      modules_.emplace_back(
          module, [context = site.context](CUmod_st* own) { release(context, [&] { return driver().unload(own); }); });
    }
    for (const GpuKernel& kernel : kernels) {
      CUfunc_st*& function = functions.emplace_back();
      Result result = kNotFound;
      for (size_t i = 0; i < modules_.size() && result == kNotFound; ++i)
        result = in_context(site.context,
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
    if (!stream_) call("create a stream", [&] { return driver().create_stream(&stream_, kNonBlocking); });
  }

  ~Stream() override {
    if (!site_.stream) release(site_.context, [&] { return driver().destroy_stream(stream_); });
  }

  Bytes allocate(int64_t size) override {
    Address address = 0;
    const Result result =
        in_context(site_.context, [&] { return driver().allocate(&address, std::max<int64_t>(size, 1)); });
    if (result == kOutOfMemory) fail("out of memory: the GPU has no room for {} more bytes", size);
    check(result, "allocate memory");
    const auto free = [context = site_.context](char* own) {
      release(context, [&] { return driver().free(address_of(own)); });
    };
    return {{std::bit_cast<char*>(address), free}, size};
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
    call("copy memory", [&] {
      if (direction == abi::kToDevice) return driver().upload(address_of(to), from, size, stream_);
      if (direction == abi::kToHost) return driver().download(to, address_of(from), size, stream_);
      return driver().copy(address_of(to), address_of(from), size, stream_);
    });
    submit(direction != abi::kOnDevice);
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
    if (waits) call("finish the model's work", [&] { return driver().wait_for_stream(stream_); });
  }

  /// The caller may destroy its stream, so this waits for the whole GPU.
  std::function<void()> waiter() const override { return std::bind_front(wait_for_cuda, site_.device.id); }

 private:
  template <class Call>
  void call(const char* action, Call work) const {
    check(in_context(site_.context, work), action);
  }

  const Program& program_;
  Site site_;
  CUstream_st* stream_;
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
  if (!site.stream) return site;
  auto* own = static_cast<CUstream_st*>(site.stream);
  CUctx_st* context = nullptr;
  unsigned long long id = 0;
  check(in_context(site.context, [&] { return driver().stream_context(own, &context); }), "use the stream");
  if (context != site.context) fail("the stream does not belong to the primary context of CUDA's GPU {}", ordinal);
  check(in_context(site.context, [&] { return driver().stream_id(own, &id); }), "use the stream");
  site.stream_id = id;
  return site;
}

std::shared_ptr<GpuProgram> load_cuda(const Site& site, const Signature& signature) {
  return std::make_shared<cuda::Program>(site, signature);
}

void wait_for_cuda(int ordinal) {
  using namespace cuda;
  enter_gpu();
  check(in_context(primary_context(ordinal), driver().wait_for_context), "finish the model's work");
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
