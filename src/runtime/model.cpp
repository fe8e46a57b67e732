#include "runtime/model.h"

#include <algorithm>

#include "runtime/arguments.h"
#include "runtime/cpus.h"
#include "support/error.h"
#include "support/file.h"
#include "support/target.h"
#include "support/text.h"

namespace treadle {
namespace {

int checked_threads(std::optional<int64_t> threads) {
  constexpr int kMaxThreads = 1024;
  if (!threads) return usable_cpus();
  if (*threads < 1 || *threads > kMaxThreads) fail("threads must be from 1 to {}, not {}", kMaxThreads, *threads);
  return static_cast<int>(*threads);
}

}  // namespace

Model::Model(Image image, std::optional<int64_t> threads, std::vector<Callback> callbacks)
    : image_(std::move(image)),
      pool_(ThreadPool::shared(checked_threads(threads))),
      recycler_(std::make_shared<Recycler>(2 * signature().outputs.size())) {
  for (const std::string& feature : signature().cpu_features)
    obstacle_ = host_has_feature(feature) ? obstacle_ : feature;
  if (!host_can_run(signature().target)) obstacle_ = signature().target;
  if (!obstacle_.empty()) return;
  externals_ = std::make_unique<Externals>(signature().externals, std::move(callbacks));
  library_ = std::make_unique<Library>(image_.code.view());
}

void Model::require_runnable() const {
  if (!library_) fail("the model was compiled for {}, which this CPU cannot run", obstacle_);
}

std::unique_ptr<Context> Model::borrow_context() const {
  const std::scoped_lock lock(mutex_);
  if (idle_contexts_.empty()) return std::make_unique<Context>(pool_);
  std::unique_ptr<Context> context = std::move(idle_contexts_.back());
  idle_contexts_.pop_back();
  return context;
}

std::vector<Tensor> Model::run(std::span<const TensorView> inputs, const RunOptions& options) const {
  require_runnable();
  check_inputs(signature(), inputs);
  check_outputs(signature(), options.out);

  std::vector<Tensor> copies;
  std::vector<const void*> pointers;
  std::vector<int64_t> dims;
  for (const TensorView& input : inputs) {
    pointers.push_back(input.is_plain() ? input.data : copies.emplace_back(copy_to_tensor(input)).bytes.data());
    dims.insert(dims.end(), input.shape.begin(), input.shape.end());
  }

  const auto given_for = [&](size_t output) -> const TensorView* {
    if (output >= options.out.size()) return nullptr;
    const std::optional<TensorView>& view = options.out[output];
    return view ? &*view : nullptr;
  };
  std::vector<Tensor> results(signature().outputs.size());
  const auto provide = [&](int64_t number, const int64_t* shape) -> void* {
    const TensorInfo& info = signature().outputs[number];
    Tensor& result = results[number] = {info.dtype, {shape, shape + info.shape.size()}, {}};
    if (const TensorView* given = given_for(number)) {
      if (given->shape != result.shape) {
        fail("output {}: the result has shape {}, but the array given for it has {}", quote(info.name),
             str(result.shape), str(given->shape));
      }
      const bool is_input = std::ranges::any_of(inputs, [&](const TensorView& in) { return overlap(in, *given); });
      if (given->data && given->is_plain() && !is_input) return given->data;
    }
    result.bytes = recycler_->allocate(element_count(result.shape) * size_of(info.dtype));
    return result.bytes.data();
  };

  if (options.profile) options.profile->resize(signature().kernels.size());
  // A context that fails is dropped, and with it an arena that bad input may have blown up.
  std::unique_ptr<Context> context = borrow_context();
  context->run(library_->entry(), pointers.data(), dims.data(), image_.weights.data(),
               {std::ref(provide), options.profile, options.timeout, externals_.get()});
  {
    const std::scoped_lock lock(mutex_);
    idle_contexts_.push_back(std::move(context));
  }

  for (size_t i = 0; i < results.size(); ++i) {
    if (const TensorView* given = given_for(i)) {
      copy_to_view(results[i], *given);
      results[i].bytes = {};
    }
  }
  return results;
}

Image load_image(const std::string& path) {
  const Bytes bytes = read_file(path);
  return at_place(path, [&] { return open_image(bytes); });
}

}  // namespace treadle
