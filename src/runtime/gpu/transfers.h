#pragma once

#include "runtime/model.h"

namespace treadle {

/// Takes the arrays of one call to where its code can use them, and the results back. On a CPU that only copies those
/// that are not plain.
class Transfers {
 public:
  /// `out` is as in `RunOptions`. `has_stream` says that the caller orders its own work with the call's.
  Transfers(const Signature& signature, Context& context, Recycler& recycler, std::span<const TensorView> inputs,
            std::span<const std::optional<TensorView>> out, bool has_stream, int64_t memory_limit);

  const void* const* inputs() const { return pointers_.data(); }
  /// The size of the copies that were made of them.
  int64_t copied_bytes() const { return copied_bytes_; }
  /// If an output is to stay on a CUDA GPU, gets its memory from the caller, who knows it by `number`. From then on it
  /// counts as one of `out`.
  void ask_for(size_t output, const int64_t* shape, const ResultAllocator& allocate, size_t number);
  /// See `Call::output`.
  std::span<char> output(int64_t number, const int64_t* shape);
  /// Results are on the GPU if an input is. One that went into `out` has no elements.
  std::vector<Tensor> finish();

 private:
  const TensorView* given_for(size_t output) const;
  const void* stage(const TensorView& input, int64_t memory_limit);
  void* in_place(const TensorView& array);
  void deliver(Tensor& result, const TensorView* given);

  const Signature& signature_;
  Context& context_;
  GpuContext* gpu_;
  Recycler& recycler_;
  std::span<const TensorView> inputs_;
  std::vector<std::optional<TensorView>> out_;
  bool has_stream_;
  bool stays_on_gpu_ = false;
  /// Whether the call uses a result of another stream, which may reuse that memory once the caller drops it.
  bool crosses_streams_ = false;
  int64_t copied_bytes_ = 0;
  std::vector<Bytes> held_;
  std::vector<const void*> pointers_;
  std::vector<Tensor> results_;
};

}  // namespace treadle
