#pragma once

#include <span>

#include "runtime/context.h"
#include "runtime/format/image.h"
#include "runtime/format/library.h"
#include "runtime/recycler.h"
#include "support/tensor.h"

namespace treadle {

class State;
class StateCall;

/// Gives the address of new memory for the output with this number and shape.
using ResultAllocator = std::function<void*(size_t output, const std::vector<int64_t>& shape)>;

struct RunOptions {
  /// Empty, or an entry per output: the caller's own array, where there is one.
  std::vector<std::optional<TensorView>> out;
  std::optional<double> timeout;                  ///< In seconds.
  std::vector<KernelProfile>* profile = nullptr;  ///< Receives an entry per kernel of the signature.
  void (*poll)() = nullptr;                       ///< See `Call::poll`.
  /// A CUDA stream or an OpenCL queue. With one, results on the GPU may not be finished when the call returns.
  void* stream = nullptr;
  const std::atomic<bool>* is_cancelled = nullptr;  ///< See `Call::is_cancelled`.
  State* state = nullptr;  ///< Of this model. Without one, a model that has state starts afresh.
  /// For results that stay on a CUDA GPU. They come back as those in `out` do.
  ResultAllocator allocate;
};

/// What each call of a model may use. The defaults are all that the process may.
struct Resources {
  std::optional<int64_t> threads;
  std::optional<int64_t> memory_limit;  ///< In bytes, for the outputs and all that lies between them and the inputs.
};

/// A loaded model. Any number of threads may run it at once.
class Model {
 public:
  /// A model for another kind of CPU can be inspected and saved, but refuses to run.
  /// `callbacks` has an entry for each external of the signature, which is null for a C function.
  explicit Model(Image image, const Resources& resources = {}, std::vector<Callback> callbacks = {});

  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;

  const Image& image() const { return image_; }
  const Signature& signature() const { return image_.signature; }
  int threads() const { return threads_; }

  /// Raises an `Error` if this machine cannot run the model.
  void require_runnable() const;

  /// For the calls of users, who would not expect a state to be dropped after each. `way` says how to start one.
  void require_stateless(std::string_view way) const;

  /// Takes the inputs in the signature's order. A result that went into `options.out` comes back with no elements.
  std::vector<Tensor> run(std::span<const TensorView> inputs, const RunOptions& options = {}) const;

 private:
  /// `arrays` describes the inputs and outputs of the code.
  std::vector<Tensor> run_code(const Signature& arrays, std::span<const TensorView> inputs, const RunOptions& options,
                               StateCall* state) const;
  std::unique_ptr<Context> borrow_context(const Site& site) const;
  void return_context(std::unique_ptr<Context> context) const;

  Image image_;
  std::vector<const void*> pieces_;  ///< Where each piece of the weights is.
  Signature with_state_;             ///< See `with_state_arrays`.
  int threads_;
  int64_t memory_limit_;
  bool poisons_;
  mutable DrawCounts draws_;
  std::unique_ptr<Library> library_;
  std::unique_ptr<Externals> externals_;
  std::shared_ptr<Recycler> recycler_;
  std::unique_ptr<GpuModel> gpu_;
  // Under `fork_safe_mutex`.
  mutable std::shared_ptr<ThreadPool> pool_;
  struct IdleContext {
    std::unique_ptr<Context> context;
    int64_t last_call;
  };
  mutable std::vector<IdleContext> idle_contexts_;  ///< The most recently used come last.
  mutable int64_t calls_ = 0;
};

/// Whether a loaded model has its own copy of the file, or shares the file's pages and so changes with it.
enum class Pages : uint8_t { Copied, Mapped };

/// Opens and checks a .tdl file, which this CPU must be able to run. Errors name the path.
Image load_image(const std::string& path, Checks checks = Checks::All, Pages pages = Pages::Copied);

}  // namespace treadle
