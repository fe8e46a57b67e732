// OpenCL 1.2 has buffers and no pointers. So an address is a buffer's number in its top bits and an offset below them,
// and a kernel takes each as two arguments.

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include <algorithm>
#include <bit>

#include "runtime/gpu/gpu.h"
#include "support/dynamic_library.h"
#include "support/file.h"
#include "support/text.h"

namespace treadle {
namespace opencl {
namespace {

// clang-format off
#define TREADLE_OPENCL_FUNCTIONS(F)                                                                                  \
  F(clGetPlatformIDs) F(clGetDeviceIDs) F(clGetDeviceInfo) F(clCreateContext) F(clGetContextInfo)                    \
  F(clCreateCommandQueue) F(clGetCommandQueueInfo) F(clRetainCommandQueue) F(clReleaseCommandQueue)                  \
  F(clCreateBuffer) F(clGetMemObjectInfo) F(clRetainMemObject) F(clReleaseMemObject)                                 \
  F(clCreateProgramWithSource) F(clBuildProgram) F(clGetProgramBuildInfo) F(clReleaseProgram)                        \
  F(clCreateKernel) F(clSetKernelArg) F(clReleaseKernel) F(clEnqueueNDRangeKernel) F(clFlush) F(clFinish)            \
  F(clEnqueueReadBuffer) F(clEnqueueWriteBuffer) F(clEnqueueCopyBuffer) F(clEnqueueFillBuffer)
// clang-format on

struct Api {
  // NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define TREADLE_DECLARE(name) decltype(&::name) name = nullptr;
  TREADLE_OPENCL_FUNCTIONS(TREADLE_DECLARE)
#undef TREADLE_DECLARE
};

const Api& api() {
  static const Api loaded = [] {
    // The program's own OpenCL comes first: it may be a preloaded one, such as a debugger's.
    const bool is_loaded = dlsym(RTLD_DEFAULT, "clGetPlatformIDs") != nullptr;
    void* library = dlopen(is_loaded ? nullptr : "libOpenCL.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) fail("the model runs on OpenCL, which is not installed ({})", dlerror());
    Api found;
#define TREADLE_FIND(name) find_function(library, "OpenCL", #name, found.name);
    TREADLE_OPENCL_FUNCTIONS(TREADLE_FIND)
#undef TREADLE_FIND
    return found;
  }();
  return loaded;
}

void check(cl_int status, const char* action) {
  // A driver may put off an allocation until its first use.
  if (status == CL_MEM_OBJECT_ALLOCATION_FAILURE || status == CL_OUT_OF_RESOURCES || status == CL_OUT_OF_HOST_MEMORY)
    fail("out of memory: the OpenCL device has no room to {} (error {})", action, status);
  if (status != CL_SUCCESS) fail("OpenCL cannot {} (error {})", action, status);
}

template <class Value, class Query, class Object>
Value info(Query query, Object object, cl_uint name) {
  Value value{};
  check(query(object, name, sizeof(Value), static_cast<void*>(&value), nullptr),
        "describe one of its objects");  // NOLINT(bugprone-sizeof-expression): some values are handles.
  return value;
}

/// An answer whose length has to be asked first.
template <class List, class Query, class... Keys>
List list_of(Query query, Keys... keys) {
  size_t bytes = 0;
  check(query(keys..., 0, nullptr, &bytes), "describe one of its objects");
  List list(bytes / sizeof(typename List::value_type), {});  // NOLINT(bugprone-sizeof-expression): as above.
  check(query(keys..., bytes, static_cast<void*>(list.data()), nullptr), "describe one of its objects");
  return list;
}

std::string name_of(cl_device_id device) {
  const auto name = list_of<std::string>(api().clGetDeviceInfo, device, CL_DEVICE_NAME);
  return name.substr(0, name.find('\0'));
}

std::vector<cl_device_id> devices_of(void* context) {
  return list_of<std::vector<cl_device_id>>(api().clGetContextInfo, static_cast<cl_context>(context),
                                            CL_CONTEXT_DEVICES);
}

/// The first whose name holds TREADLE_OPENCL_DEVICE. GPUs come first.
cl_device_id choose_device() {
  constexpr cl_uint kMost = 64;
  cl_platform_id platforms[kMost];
  cl_uint platform_count = 0;
  if (api().clGetPlatformIDs(kMost, platforms, &platform_count) != CL_SUCCESS) platform_count = 0;
  const std::string wanted = environment("TREADLE_OPENCL_DEVICE");
  std::vector<std::string> names;
  for (const cl_device_type type : {cl_device_type{CL_DEVICE_TYPE_GPU}, cl_device_type{CL_DEVICE_TYPE_ALL}}) {
    names.clear();
    for (cl_platform_id platform : std::span(platforms, std::min(platform_count, kMost))) {
      cl_device_id devices[kMost];
      cl_uint count = 0;
      if (api().clGetDeviceIDs(platform, type, kMost, devices, &count) != CL_SUCCESS) continue;
      for (cl_device_id device : std::span(devices, std::min(count, kMost))) {
        if (names.emplace_back(name_of(device)).find(wanted) != std::string::npos) return device;
      }
    }
  }
  if (names.empty()) fail("the model runs on OpenCL, which finds no device; install your GPU's driver, or PoCL");
  fail("TREADLE_OPENCL_DEVICE is {}, but the devices are {}", quote(wanted), join(names, quote));
}

/// It is never released.
cl_context default_context() {
  static cl_context context = [] {
    cl_device_id device = choose_device();
    cl_int status = CL_SUCCESS;
    cl_context made = api().clCreateContext(nullptr, 1, &device, nullptr, nullptr, &status);
    check(status, "open the device");
    return made;
  }();
  return context;
}

template <class Object>
std::shared_ptr<Object> owned(Object* object, cl_int (*release)(Object*)) {
  return {object, [release](Object* own) {
            if (own && !has_inherited_gpu()) release(own);
          }};
}

class Addresses {
 public:
  static Addresses& all() {
    static Addresses& table = *new Addresses;
    return table;
  }

  /// Takes over one reference to the buffer.
  Bytes add(cl_mem memory, int64_t offset, int64_t size) {
    const auto held = owned(memory, api().clReleaseMemObject);
    const std::scoped_lock lock(mutex_);
    const size_t number = std::find(buffers_.begin() + 1, buffers_.end(), nullptr) - buffers_.begin();
    if (number >> (64 - kOffsetBits) != 0) fail("out of memory: {} OpenCL buffers are in use", number);
    buffers_.resize(std::max(buffers_.size(), number + 1));
    buffers_[number] = memory;
    return {{std::bit_cast<char*>((number << kOffsetBits) + offset), [this, number, held](char*) { remove(number); }},
            size};
  }

  std::pair<cl_mem, uint64_t> find(const void* address) {
    const auto bits = std::bit_cast<uint64_t>(address);
    const std::scoped_lock lock(mutex_);
    return {buffers_.at(bits >> kOffsetBits), bits % (uint64_t{1} << kOffsetBits)};
  }

 private:
  static constexpr int kOffsetBits = 44;

  void remove(size_t number) {
    if (has_inherited_gpu()) return;
    const std::scoped_lock lock(mutex_);
    buffers_[number] = nullptr;
  }

  std::mutex mutex_;
  std::vector<cl_mem> buffers_ = {nullptr};  ///< The first stays null, as the null address does.
};

class Program : public GpuProgram {
 public:
  Program(const Site& site, const Signature& signature)
      : GpuProgram(signature.gpu_kernels), device(devices_of(site.context).at(site.device.id)) {
    if (kernels.empty()) return;
    const auto code = std::ranges::find(signature.gpu_code, GpuCode::kOpenCl, &GpuCode::form);
    if (code == signature.gpu_code.end() || code->modules.size() != 1) fail("the model has no OpenCL code");
    const char* source = code->modules[0].c_str();
    cl_int status = CL_SUCCESS;
    built = owned(api().clCreateProgramWithSource(static_cast<cl_context>(site.context), 1, &source, nullptr, &status),
                  api().clReleaseProgram);
    check(status, "take the model's code");
    const bool is_exact = info<cl_device_fp_config>(api().clGetDeviceInfo, device, CL_DEVICE_SINGLE_FP_CONFIG) &
                          CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT;
    status = api().clBuildProgram(
        built.get(), 1, &device,
        is_exact ? "-cl-std=CL1.2 -w -cl-fp32-correctly-rounded-divide-sqrt" : "-cl-std=CL1.2 -w", nullptr, nullptr);
    if (status == CL_BUILD_PROGRAM_FAILURE) {
      const auto log = list_of<std::string>(api().clGetProgramBuildInfo, built.get(), device, CL_PROGRAM_BUILD_LOG);
      fail("the OpenCL device {} cannot build the model: {}", quote(name_of(device)), log.substr(0, 1000));
    }
    check(status, "build the model");
  }

  std::unique_ptr<Queue> open(const Site& site) override;

  cl_device_id device;
  std::shared_ptr<_cl_program> built;
};

class CommandQueue : public Queue {
 public:
  CommandQueue(const Program& program, const Site& site)
      : program_(program), context_(static_cast<cl_context>(site.context)), kernels_(program.kernels.size()) {
    auto* queue = static_cast<cl_command_queue>(site.stream);
    cl_int status = queue ? api().clRetainCommandQueue(queue) : CL_SUCCESS;
    if (!queue) queue = api().clCreateCommandQueue(context_, program.device, 0, &status);
    check(status, "open a queue");
    queue_ = owned(queue, api().clReleaseCommandQueue);
  }

  ~CommandQueue() override {
    if (!has_inherited_gpu()) api().clFinish(queue_.get());
  }

  Bytes allocate(int64_t size) override {
    const auto most = info<cl_ulong>(api().clGetDeviceInfo, program_.device, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
    if (static_cast<cl_ulong>(size) > most)
      fail("out of memory: {} bytes are needed in one piece, but the OpenCL device allows {}", size, most);
    cl_int status = CL_SUCCESS;
    cl_mem memory = api().clCreateBuffer(context_, CL_MEM_READ_WRITE, std::max<int64_t>(size, 1), nullptr, &status);
    check(status, "allocate memory");
    return Addresses::all().add(memory, 0, size);
  }

  Bytes borrow(const TensorView& array) override {
    auto* memory = static_cast<cl_mem>(array.data);
    if (info<cl_context>(api().clGetMemObjectInfo, memory, CL_MEM_CONTEXT) != context_)
      fail("its buffer belongs to another OpenCL context");
    const auto size = info<int64_t>(api().clGetMemObjectInfo, memory, CL_MEM_SIZE);
    if (array.byte_offset < 0 || array.byte_offset > size - array.bytes())
      fail("its buffer has {} bytes, too few for {} from offset {}", size, array.bytes(), array.byte_offset);
    check(api().clRetainMemObject(memory), "use a buffer");
    return Addresses::all().add(memory, array.byte_offset, array.bytes());
  }

  void* handle_of(void* address) override { return Addresses::all().find(address).first; }

  void copy(void* to, const void* from, int64_t size, abi::Direction direction) override {
    const auto [memory, offset] = Addresses::all().find(direction == abi::kToHost ? from : to);
    cl_int status = CL_SUCCESS;
    if (direction == abi::kToHost) {
      status = api().clEnqueueReadBuffer(queue_.get(), memory, CL_TRUE, offset, size, to, 0, nullptr, nullptr);
    } else if (direction == abi::kToDevice) {
      status = api().clEnqueueWriteBuffer(queue_.get(), memory, CL_TRUE, offset, size, from, 0, nullptr, nullptr);
    } else {
      const auto [source, start] = Addresses::all().find(from);
      status = api().clEnqueueCopyBuffer(queue_.get(), source, memory, start, offset, size, 0, nullptr, nullptr);
    }
    check(status, "copy memory");
    // A blocking write only promises that the source has been read.
    if (direction == abi::kToDevice) submit(true);
  }

  void clear(void* to, int64_t size) override {
    const auto [memory, offset] = Addresses::all().find(to);
    const char zero = 0;
    check(api().clEnqueueFillBuffer(queue_.get(), memory, &zero, 1, offset, size, 0, nullptr, nullptr), "clear memory");
  }

  void launch(size_t number, int64_t blocks, const int64_t* arguments) override {
    const GpuKernel& described = program_.kernels[number];
    // A kernel object holds its arguments, so each queue has its own.
    std::shared_ptr<_cl_kernel>& kernel = kernels_[number];
    if (!kernel) {
      cl_int status = CL_SUCCESS;
      kernel =
          owned(api().clCreateKernel(program_.built.get(), described.name.c_str(), &status), api().clReleaseKernel);
      check(status, "load a kernel");
    }
    cl_uint position = 0;
    const auto pass = [&](const auto& value) {
      check(api().clSetKernelArg(kernel.get(), position++, 8, static_cast<const void*>(&value)), "pass an argument");
    };
    for (const char kind : described.parameters) {
      if (kind == 's') {
        pass(*arguments++);
        continue;
      }
      const auto [memory, offset] = Addresses::all().find(std::bit_cast<void*>(*arguments++));
      pass(memory);
      pass(offset);
    }
    const auto threads = static_cast<size_t>(described.threads);
    const size_t all = threads * blocks;
    const cl_int status =
        api().clEnqueueNDRangeKernel(queue_.get(), kernel.get(), 1, nullptr, &all, &threads, 0, nullptr, nullptr);
    if (status == CL_INVALID_WORK_GROUP_SIZE || status == CL_INVALID_WORK_ITEM_SIZE)
      fail("the OpenCL device cannot run kernel {} with {} threads in a group", described.name, threads);
    check(status, "launch a kernel");
  }

  void submit(bool waits) override {
    check((waits ? api().clFinish : api().clFlush)(queue_.get()), "finish the model's work");
  }

  std::function<void()> waiter() const override {
    return [queue = queue_] {
      enter_gpu();
      check(api().clFinish(queue.get()), "finish the model's work");
    };
  }

 private:
  const Program& program_;
  cl_context context_;
  std::shared_ptr<_cl_command_queue> queue_;
  std::vector<std::shared_ptr<_cl_kernel>> kernels_;
};

std::unique_ptr<Queue> Program::open(const Site& site) { return std::make_unique<CommandQueue>(*this, site); }

}  // namespace
}  // namespace opencl

/// A device's id is its place among those of its context.
Site locate_opencl(const TensorView* array, void* stream) {
  using namespace opencl;
  auto* queue = static_cast<cl_command_queue>(stream);
  if (queue) {
    if (info<cl_command_queue_properties>(api().clGetCommandQueueInfo, queue, CL_QUEUE_PROPERTIES) &
        CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE)
      fail("the OpenCL queue must run its commands in order");
    auto* context = info<cl_context>(api().clGetCommandQueueInfo, queue, CL_QUEUE_CONTEXT);
    const std::vector<cl_device_id> devices = devices_of(context);
    const auto own =
        std::ranges::find(devices, info<cl_device_id>(api().clGetCommandQueueInfo, queue, CL_QUEUE_DEVICE));
    return {{DeviceKind::OpenCl, static_cast<int32_t>(own - devices.begin())}, context, stream};
  }
  if (!array || !array->data) return {{DeviceKind::OpenCl, 0}, default_context()};
  auto* context = info<cl_context>(api().clGetMemObjectInfo, static_cast<cl_mem>(array->data), CL_MEM_CONTEXT);
  if (const size_t count = devices_of(context).size(); static_cast<size_t>(array->device.id) >= count)
    fail("the buffer's OpenCL context has no device number {}; it has {}", array->device.id, count);
  return {array->device, context};
}

std::shared_ptr<GpuProgram> load_opencl(const Site& site, const Signature& signature) {
  return std::make_shared<opencl::Program>(site, signature);
}

}  // namespace treadle
