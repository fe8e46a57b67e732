#pragma once

#include <span>

#include "runtime/context.h"
#include "runtime/image.h"
#include "runtime/library.h"
#include "runtime/recycler.h"
#include "support/tensor.h"

namespace treadle {

struct RunOptions {
  /// Empty, or an entry per output: the caller's own array, where there is one.
  std::vector<std::optional<TensorView>> out;
  std::optional<double> timeout;                  ///< In seconds; checked between kernels.
  std::vector<KernelProfile>* profile = nullptr;  ///< Receives an entry per kernel of the signature.
};

/// A loaded model. Any number of threads may run it at once.
class Model {
 public:
  /// With no thread count, it uses every CPU that it may. A model for another kind of CPU loads, but refuses to run.
  /// `callbacks` has an entry for each external of the signature, which is null for a C function.
  explicit Model(Image image, std::optional<int64_t> threads = {}, std::vector<Callback> callbacks = {});

  const Image& image() const { return image_; }
  const Signature& signature() const { return image_.signature; }
  int threads() const { return pool_->threads(); }

  /// Raises an `Error` if this machine cannot run the model.
  void require_runnable() const;

  /// Takes the inputs in the signature's order. A result that went into `options.out` comes back with no elements.
  std::vector<Tensor> run(std::span<const TensorView> inputs, const RunOptions& options = {}) const;

 private:
  std::unique_ptr<Context> borrow_context() const;

  Image image_;
  std::string obstacle_;  ///< What keeps this CPU from running the code, if anything.
  std::unique_ptr<Library> library_;
  std::unique_ptr<Externals> externals_;
  std::shared_ptr<ThreadPool> pool_;
  std::shared_ptr<Recycler> recycler_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Context>> idle_contexts_;
};

/// Opens and checks a .tdl file. Errors name the path.
Image load_image(const std::string& path);

}  // namespace treadle
