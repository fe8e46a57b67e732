#include "runtime/model.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "runtime/arguments.h"
#include "runtime/gpu/transfers.h"
#include "runtime/machine.h"
#include "runtime/state.h"
#include "runtime/threads/forks.h"
#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

namespace treadle {
namespace {

int checked_threads(std::optional<int64_t> threads) {
  if (!threads) return usable_cpus();
  if (*threads < 1 || *threads > kMostThreads) fail("threads must be from 1 to {}, not {}", kMostThreads, *threads);
  return static_cast<int>(*threads);
}

int64_t checked_memory_limit(std::optional<int64_t> limit, DeviceKind device) {
  if (limit && *limit < 1) fail("memory_limit must be a positive number of bytes, not {}", *limit);
  return std::min(limit.value_or(INT64_MAX), device == DeviceKind::Cpu ? usable_memory() : INT64_MAX);
}

/// A C library that lies in a model's folder takes the place of the one with that name that it was compiled with.
void find_libraries_beside(const std::string& path, Signature& signature) {
  for (External& external : signature.externals) {
    const size_t slash = external.library.rfind('/');
    // A bare name is for the system to find.
    if (external.kind != External::Kind::Native || slash == std::string::npos) continue;
    const std::string beside = path.substr(0, path.rfind('/') + 1) + external.library.substr(slash + 1);
    if (access(beside.c_str(), F_OK) == 0) external.library = real_path(beside);
  }
}

void require_runnable_build(const Image& image) {
  if (image.builds.size() > 1 && !missing_from_cpu(image.signature).empty())
    fail("the model was compiled for {}, none of which this CPU can run", join(targets_of(image)));
  require_runnable(image.signature);
}

}  // namespace

Model::Model(Image image, const Resources& resources, std::vector<Callback> callbacks)
    : image_(std::move(image)),
      with_state_(with_state_arrays(signature())),
      threads_(checked_threads(resources.threads)),
      memory_limit_(checked_memory_limit(resources.memory_limit, signature().device)),
      poisons_(is_checking_mode()),
      recycler_(std::make_shared<Recycler>(2 * with_state_.outputs.size())),
      pool_(ThreadPool::shared(threads_)) {
  if (!missing_from_cpu(signature()).empty()) return;
  externals_ = std::make_unique<Externals>(signature().externals, std::move(callbacks));
  library_ = std::make_unique<Library>(image_.build().code.view());
  for (const Piece& piece : image_.build().weights) pieces_.push_back(piece.bytes.data());
  if (signature().device != DeviceKind::Cpu) gpu_ = std::make_unique<GpuModel>(image_);
}

void Model::require_runnable() const {
  if (!library_) require_runnable_build(image_);
}

void Model::require_stateless(std::string_view way) const {
  if (signature().states.empty()) return;
  fail("the model keeps {} from call to call, so {}", quote(signature().states[0].tensor.name), way);
}

std::unique_ptr<Context> Model::borrow_context(const Site& site) const {
  std::unique_lock lock(fork_safe_mutex(this));
  if (!pool_->has_workers()) {
    lock.unlock();
    std::shared_ptr<ThreadPool> pool = ThreadPool::shared(threads_);
    lock.lock();
    idle_contexts_.clear();
    pool_.swap(pool);
  }
  for (auto idle = idle_contexts_.end(); idle != idle_contexts_.begin();) {
    if ((--idle)->context->gpu() && idle->context->gpu()->site != site) continue;
    std::unique_ptr<Context> context = std::move(idle->context);
    idle_contexts_.erase(idle);
    return context;
  }
  std::shared_ptr<ThreadPool> pool = pool_;
  lock.unlock();
  const size_t arrays = with_state_.inputs.size() + with_state_.outputs.size();
  return std::make_unique<Context>(std::move(pool),
                                   gpu_ ? std::make_unique<GpuContext>(site, gpu_->program_at(site), arrays) : nullptr);
}

void Model::return_context(std::unique_ptr<Context> context) const {
  // Each stream has its own, and streams come and go.
  constexpr size_t kMostOnGpu = 16;
  std::unique_lock lock(fork_safe_mutex(this));
  const int64_t call = ++calls_;
  idle_contexts_.push_back({std::move(context), call});
  const bool is_crowded = gpu_ && idle_contexts_.size() > kMostOnGpu;
  if (is_crowded || call - idle_contexts_.front().last_call > kCallsBetweenTrims) {
    context = std::move(idle_contexts_.front().context);
    idle_contexts_.erase(idle_contexts_.begin());
  }
  // Memory is freed outside the lock.
  lock.unlock();
  if (call % kCallsBetweenTrims == 0) recycler_->trim();
}

std::vector<Tensor> Model::run(std::span<const TensorView> inputs, const RunOptions& options) const {
  require_runnable();
  check_inputs(signature(), inputs);
  check_outputs(signature(), options.out);
  if (signature().states.empty()) return run_code(signature(), inputs, options, nullptr);

  std::optional<State> fresh;
  StateCall call(options.state ? *options.state : fresh.emplace(signature()), inputs);
  check_inputs(with_state_, call.inputs());
  RunOptions shifted = options;
  if (!options.out.empty()) shifted.out.insert(shifted.out.begin(), call.outputs(), std::nullopt);
  std::vector<Tensor> results = run_code(with_state_, call.inputs(), shifted, &call);
  call.commit(results);
  return results;
}

std::vector<Tensor> Model::run_code(const Signature& arrays, std::span<const TensorView> inputs,
                                    const RunOptions& options, StateCall* state) const {
  const TensorView* on_gpu = check_devices(arrays, inputs, options.out);
  if (options.stream && !gpu_) fail("the model was compiled for a CPU, so it takes no stream");

  std::vector<int64_t> dims;
  for (const TensorView& input : inputs) dims.insert(dims.end(), input.shape.begin(), input.shape.end());
  const Site site = gpu_ ? gpu_->locate(on_gpu, options.stream) : Site();
  if (state) require_uncaptured(site, "changes a state");
  // A context that fails is dropped, and with it an arena that bad input may have blown up.
  std::unique_ptr<Context> context = borrow_context(site);
  Transfers transfers(arrays, *context, *recycler_, inputs, options.out, options.stream != nullptr, memory_limit_);
  const auto output = [&](int64_t number, const int64_t* shape) {
    const auto allocate = [&] { return transfers.output(number, shape); };
    const size_t for_state = state ? state->outputs() : 0;
    if (std::cmp_less(number, for_state)) return state->output(number, shape, *context, std::cref(allocate));
    if (options.allocate) transfers.ask_for(number, shape, options.allocate, number - for_state);
    return allocate();
  };
  if (options.profile) options.profile->resize(signature().kernels.size());
  const void* weights =
      image_.build().abi_version >= abi::kFirstWithPieces ? static_cast<const void*>(pieces_.data()) : pieces_[0];
  context->run(
      library_->entry(), transfers.inputs(), dims.data(), weights,
      {std::cref(output), options.profile, options.timeout, externals_.get(), memory_limit_,
       transfers.copied_bytes() + (state ? state->bytes() : 0), options.poll, options.is_cancelled, &draws_, poisons_});
  std::vector<Tensor> results = transfers.finish();
  return_context(std::move(context));
  return results;
}

Image load_image(const std::string& path, Checks checks, Pages pages) {
  const Bytes mapped = pages == Pages::Mapped ? map_file(path) : Bytes();
  const auto file = pages == Pages::Mapped ? nullptr : std::make_shared<const FileReader>(path);
  return at_place(path, [&] {
    Image image = file ? open_image(file, checks) : open_image(mapped, checks);
    require_runnable_build(image);
    find_libraries_beside(path, image.signature);
    image.sources.add(path, "the model itself");
    return image;
  });
}

}  // namespace treadle
