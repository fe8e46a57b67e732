#include "runtime/c_api.h"

#include <deque>

#include "runtime/arguments.h"
#include "runtime/model.h"
#include "runtime/state.h"
#include "support/dlpack.h"
#include "support/text.h"

namespace treadle::c_api {
namespace {

thread_local std::string last_error;

TreadleDType to_c(DType dtype) { return {to_dlpack(dtype).code, to_dlpack(dtype).bits, 1}; }

/// The C form of a `TensorInfo`, which it points into.
class Description {
 public:
  explicit Description(const TensorInfo& tensor) {
    for (const Dimension& dimension : tensor.shape) {
      sizes_.push_back(std::max<int64_t>(dimension.size, -1));
      names_.push_back(dimension.name.c_str());
    }
    info_ = {tensor.name.c_str(), to_c(tensor.dtype), static_cast<int32_t>(sizes_.size()), sizes_.data(),
             names_.data()};
  }
  Description(const Description&) = delete;
  Description& operator=(const Description&) = delete;

  const TreadleTensorInfo* info() const { return &info_; }

 private:
  std::vector<int64_t> sizes_;
  std::vector<const char*> names_;
  TreadleTensorInfo info_{};
};

TensorView view_of(const TreadleTensor& tensor, const char* role, const std::string& name) {
  try {
    return c_api::view_of(tensor);
  } catch (const Error& error) {
    fail("{} {}: {}", role, quote(name), error.what());
  }
}

DeviceKind kind_of(int32_t type) {
  constexpr int32_t kPinned = 3;
  constexpr int32_t kManaged = 13;
  if (type == TREADLE_CPU || type == kPinned) return DeviceKind::Cpu;
  if (type == TREADLE_CUDA || type == kManaged) return DeviceKind::Cuda;
  if (type != TREADLE_OPENCL) fail("it is not in the memory of the CPU, CUDA or OpenCL: its device type is {}", type);
  return DeviceKind::OpenCl;
}

template <class Items>
const auto& item_at(const Items& items, size_t index, const char* role) {
  if (index >= items.size()) fail("there is no {} {}; the model has {}", role, index, items.size());
  return items[index];
}

template <class Work>
int status_of(Work work) {
  const bool is_done = guarded([&] {
    work();
    return true;
  });
  return is_done ? 0 : -1;
}

Checks checks_of(const TreadleLoadOptions& options) {
  return options.skip_weight_check ? Checks::AllButWeights : Checks::All;
}

}  // namespace
}  // namespace treadle::c_api

using namespace treadle;
using namespace treadle::c_api;

struct TreadleModel {
  Model model;
  std::deque<Description> inputs;
  std::deque<Description> outputs;
};

struct TreadleResults {
  std::vector<Tensor> tensors;
  std::vector<TreadleTensor> views;
};

struct TreadleState {
  const Model& model;
  State state;
};

TensorView c_api::view_of(const TreadleTensor& tensor) {
  const DeviceKind kind = kind_of(tensor.device.type);
  if (tensor.ndim < 0) fail("its ndim is {}", tensor.ndim);
  check_rank(tensor.ndim);
  TensorView view{.dtype = from_dlpack({tensor.dtype.code, tensor.dtype.bits}, tensor.dtype.lanes),
                  .device = {kind, kind == DeviceKind::Cpu ? 0 : tensor.device.id}};
  if (tensor.ndim > 0) view.shape.assign(given(tensor.shape, "its shape"), tensor.shape + tensor.ndim);
  if (tensor.strides) view.strides.assign(tensor.strides, tensor.strides + tensor.ndim);
  if (element_count(view.shape) > 0) given(tensor.data, "its data");
  const bool is_handle = kind == DeviceKind::OpenCl || !tensor.data;
  view.data = is_handle ? tensor.data : static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.byte_offset = is_handle ? static_cast<int64_t>(tensor.byte_offset) : 0;
  return view;
}

TreadleTensor c_api::to_c(const Tensor& tensor) {
  return {tensor.bytes.data(),
          {static_cast<int32_t>(tensor.device.kind), tensor.device.id},
          static_cast<int32_t>(tensor.shape.size()),
          to_c(tensor.dtype),
          tensor.shape.data()};
}

void c_api::remember_error(const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";  // Short enough to need none.
  }
}

TreadleModel* c_api::make_model(Image image, const TreadleLoadOptions& options) {
  const auto unless_zero = [](int64_t value) { return value == 0 ? std::nullopt : std::optional(value); };
  std::unique_ptr<TreadleModel> made(
      new TreadleModel{Model(std::move(image), {unless_zero(options.threads), unless_zero(options.memory_limit)})});
  for (const TensorInfo& tensor : made->model.signature().inputs) made->inputs.emplace_back(tensor);
  for (const TensorInfo& tensor : made->model.signature().outputs) made->outputs.emplace_back(tensor);
  return made.release();
}

const char* treadle_version() { return TREADLE_VERSION; }

const char* treadle_last_error() { return last_error.c_str(); }

TreadleModel* treadle_load(const char* path, const TreadleLoadOptions* options) {
  return guarded([&] {
    const TreadleLoadOptions chosen = read_options(options);
    return make_model(
        load_image(given(path, "path"), checks_of(chosen), chosen.map_file ? Pages::Mapped : Pages::Copied), chosen);
  });
}

TreadleModel* treadle_load_bytes(const void* bytes, size_t size, const TreadleLoadOptions* options) {
  return guarded([&] {
    const TreadleLoadOptions chosen = read_options(options);
    Image image = open_image(Bytes::copy({static_cast<const char*>(given(bytes, "bytes")), size}), checks_of(chosen));
    require_runnable(image.signature);
    return make_model(std::move(image), chosen);
  });
}

int treadle_save(const TreadleModel* model, const char* path) {
  return status_of([&] { save_image(given(model, "model")->model.image(), given(path, "path")); });
}

void treadle_model_free(TreadleModel* model) { delete model; }

size_t treadle_input_count(const TreadleModel* model) {
  return guarded([&] { return given(model, "model")->inputs.size(); });
}

size_t treadle_output_count(const TreadleModel* model) {
  return guarded([&] { return given(model, "model")->outputs.size(); });
}

const TreadleTensorInfo* treadle_input(const TreadleModel* model, size_t index) {
  return guarded([&] { return item_at(given(model, "model")->inputs, index, "input").info(); });
}

const TreadleTensorInfo* treadle_output(const TreadleModel* model, size_t index) {
  return guarded([&] { return item_at(given(model, "model")->outputs, index, "output").info(); });
}

const char* treadle_metadata(const TreadleModel* model, const char* key) {
  return guarded([&] {
    const auto& metadata = given(model, "model")->model.signature().metadata;
    const auto found = metadata.find(given(key, "key"));
    if (found == metadata.end()) fail("the model's metadata has no key {}", quote(key));
    return found->second.c_str();
  });
}

namespace {

TreadleResults* run_model(const Model& model, State* state, const TreadleTensor* inputs, size_t input_count,
                          const TreadleRunOptions* options) {
  const Signature& signature = model.signature();
  const TreadleRunOptions chosen = read_options(options);
  if (!(chosen.timeout >= 0)) fail("timeout must be a number of seconds, not {}", chosen.timeout);
  check_input_count(signature, input_count);
  std::vector<TensorView> views;
  for (size_t i = 0; i < input_count; ++i)
    views.push_back(view_of(given(inputs, "inputs")[i], "input", signature.inputs[i].name));
  RunOptions run{.stream = chosen.stream, .state = state};
  if (chosen.timeout > 0) run.timeout = chosen.timeout;
  for (size_t i = 0; chosen.out && i < signature.outputs.size(); ++i) {
    run.out.push_back(chosen.out[i] ? std::optional(view_of(*chosen.out[i], "output", signature.outputs[i].name))
                                    : std::nullopt);
  }

  auto results = std::make_unique<TreadleResults>();
  results->tensors = model.run(views, run);
  for (const Tensor& tensor : results->tensors) {
    const TreadleTensor* own = chosen.out ? chosen.out[results->views.size()] : nullptr;
    results->views.push_back(own ? *own : to_c(tensor));
  }
  return results.release();
}

}  // namespace

TreadleResults* treadle_run(const TreadleModel* model, const TreadleTensor* inputs, size_t input_count,
                            const TreadleRunOptions* options) {
  return guarded([&] {
    given(model, "model")->model.require_stateless("run it with treadle_start and treadle_state_run");
    return run_model(model->model, nullptr, inputs, input_count, options);
  });
}

const TreadleTensor* treadle_result(const TreadleResults* results, size_t index) {
  return guarded([&] { return &item_at(given(results, "results")->views, index, "output"); });
}

void treadle_results_free(TreadleResults* results) { delete results; }

TreadleState* treadle_start(const TreadleModel* model) {
  return guarded([&] { return new TreadleState{given(model, "model")->model, State(model->model.signature())}; });
}

int treadle_state_set(TreadleState* state, const char* name, const TreadleTensor* value) {
  return status_of([&] {
    const std::string own = given(name, "name");
    given(state, "state")->state.set(own, view_of(*given(value, "value"), "state", own));
  });
}

TreadleResults* treadle_state_run(TreadleState* state, const TreadleTensor* inputs, size_t input_count,
                                  const TreadleRunOptions* options) {
  return guarded([&] {
    const Model& model = given(state, "state")->model;
    return run_model(model, &state->state, inputs, input_count, options);
  });
}

int64_t treadle_state_length(const TreadleState* state) {
  return guarded([&] { return given(state, "state")->state.length() + 1; }) - 1;
}

int treadle_state_truncate(TreadleState* state, int64_t length) {
  return status_of([&] { given(state, "state")->state.truncate(length); });
}

TreadleState* treadle_state_fork(const TreadleState* state) {
  return guarded([&] { return new TreadleState(*given(state, "state")); });
}

int treadle_state_reset(TreadleState* state) {
  return status_of([&] { given(state, "state")->state.reset(); });
}

void treadle_state_free(TreadleState* state) { delete state; }
