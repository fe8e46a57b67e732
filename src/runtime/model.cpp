#include "runtime/model.h"

#include <algorithm>

#include "runtime/arguments.h"
#include "runtime/forks.h"
#include "runtime/machine.h"
#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

namespace treadle {
namespace {

int checked_threads(std::optional<int64_t> threads) {
  constexpr int kMaxThreads = 1024;
  if (!threads) return usable_cpus();
  if (*threads < 1 || *threads > kMaxThreads) fail("threads must be from 1 to {}, not {}", kMaxThreads, *threads);
  return static_cast<int>(*threads);
}

int64_t checked_memory_limit(std::optional<int64_t> limit) {
  if (limit && *limit < 1) fail("memory_limit must be a positive number of bytes, not {}", *limit);
  return std::min(limit.value_or(INT64_MAX), usable_memory());
}

}  // namespace

Model::Model(Image image, const Resources& resources, std::vector<Callback> callbacks)
    : image_(std::move(image)),
      threads_(checked_threads(resources.threads)),
      memory_limit_(checked_memory_limit(resources.memory_limit)),
      recycler_(std::make_shared<Recycler>(2 * signature().outputs.size())),
      pool_(ThreadPool::shared(threads_)) {
  if (!missing_from_cpu(signature()).empty()) return;
  externals_ = std::make_unique<Externals>(signature().externals, std::move(callbacks));
  library_ = std::make_unique<Library>(image_.code.view());
}

void Model::require_runnable() const {
  if (!library_) treadle::require_runnable(signature());
}

std::unique_ptr<Context> Model::borrow_context() const {
  std::unique_lock lock(fork_safe_mutex(this));
  if (!pool_->has_workers()) {
    lock.unlock();
    std::shared_ptr<ThreadPool> pool = ThreadPool::shared(threads_);
    lock.lock();
    idle_contexts_.clear();
    pool_.swap(pool);
  }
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
    // With strides of zero, an array can stand for far more than it holds.
    if (const int64_t size = element_count(input.shape) * size_of(input.dtype);
        !input.is_plain() && size > memory_limit_) {
      fail("input {}: out of memory: a contiguous copy needs {} bytes, but the limit is {}",
           quote(signature().inputs[pointers.size()].name), size, memory_limit_);
    }
    pointers.push_back(input.is_plain() ? input.data : copies.emplace_back(copy_to_tensor(input)).bytes.data());
    dims.insert(dims.end(), input.shape.begin(), input.shape.end());
  }

  const auto given_for = [&](size_t output) -> const TensorView* {
    if (output >= options.out.size()) return nullptr;
    const std::optional<TensorView>& view = options.out[output];
    return view ? &*view : nullptr;
  };
  // A context that fails is dropped, and with it an arena that bad input may have blown up.
  std::unique_ptr<Context> context = borrow_context();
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
    const int64_t size = element_count(result.shape) * size_of(info.dtype);
    context->claim(size);
    result.bytes = recycler_->allocate(size);
    return result.bytes.data();
  };

  if (options.profile) options.profile->resize(signature().kernels.size());
  context->run(library_->entry(), pointers.data(), dims.data(), image_.weights.data(),
               {std::ref(provide), options.profile, options.timeout, externals_.get(), memory_limit_, options.poll});
  {
    const std::scoped_lock lock(fork_safe_mutex(this));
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

Image load_image(const std::string& path, Checks checks) {
  const Bytes bytes = read_file(path);
  return at_place(path, [&] {
    Image image = open_image(bytes, checks);
    require_runnable(image.signature);
    return image;
  });
}

}  // namespace treadle
