#include "runtime/gpu/transfers.h"

#include <algorithm>

#include "runtime/gpu/pending_results.h"
#include "runtime/overlap.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {

Transfers::Transfers(const Signature& signature, Context& context, Recycler& recycler,
                     std::span<const TensorView> inputs, std::span<const std::optional<TensorView>> out,
                     bool has_stream, int64_t memory_limit)
    : signature_(signature),
      context_(context),
      gpu_(context.gpu()),
      recycler_(recycler),
      inputs_(inputs),
      out_(out.begin(), out.end()),
      has_stream_(has_stream),
      results_(signature.outputs.size()) {
  pointers_.reserve(inputs.size());
  for (const TensorView& input : inputs) {
    stays_on_gpu_ |= input.device.is_gpu();
    try {
      pointers_.push_back(stage(input, memory_limit));
    } catch (const Error& error) {
      fail("input {}: {}", quote(signature.inputs[pointers_.size()].name), error.what());
    }
  }
}

const TensorView* Transfers::given_for(size_t output) const {
  return output < out_.size() && out_[output] ? &*out_[output] : nullptr;
}

void Transfers::ask_for(size_t output, const int64_t* shape, const ResultAllocator& allocate, size_t number) {
  const TensorInfo& info = signature_.outputs[output];
  if (!stays_on_gpu_ || gpu_->site.device.kind != DeviceKind::Cuda || given_for(output)) return;
  TensorView array{info.dtype, {shape, shape + info.shape.size()}, {}, nullptr, gpu_->site.device};
  context_.claim(array.bytes());
  array.data = allocate(number, array.shape);
  out_.resize(signature_.outputs.size());
  out_[output] = array;
}

void* Transfers::in_place(const TensorView& array) {
  if (!gpu_) return array.data;
  // An empty array may have no memory at all.
  if (array.bytes() == 0) return gpu_->program->weights[0].data();
  // The inputs of a graph have to outlive it in any case.
  crosses_streams_ |= await_result(array, gpu_->site) && !gpu_->site.is_capturing;
  return held_.emplace_back(gpu_->queue->borrow(array)).data();
}

const void* Transfers::stage(const TensorView& input, int64_t memory_limit) {
  if (gpu_ ? input.device.is_gpu() || input.bytes() == 0 : input.is_plain()) return in_place(input);
  // With strides of zero, an array can stand for far more than it holds.
  if (input.bytes() > memory_limit - copied_bytes_)
    fail("out of memory: a contiguous copy needs {} bytes, but the limit is {}", input.bytes(), memory_limit);
  copied_bytes_ += input.bytes();
  const void* plain = input.is_plain() ? input.data : held_.emplace_back(copy_to_tensor(input).bytes).data();
  if (!gpu_) return plain;
  void* place = held_.emplace_back(gpu_->recycler->allocate(input.bytes())).data();
  gpu_->queue->copy(place, plain, input.bytes(), abi::kToDevice);
  return place;
}

std::span<char> Transfers::output(int64_t number, const int64_t* shape) {
  const TensorInfo& info = signature_.outputs[number];
  Tensor& result = results_[number] = {info.dtype, {shape, shape + info.shape.size()}, {}};
  const int64_t size = element_count(result.shape) * size_of(info.dtype);
  const auto at = [&](void* data) { return std::span(static_cast<char*>(data), size); };
  const TensorView* given = given_for(number);
  if (given) {
    if (given->shape != result.shape) {
      fail("output {}: the result has shape {}, but the array given for it has {}", quote(info.name), str(result.shape),
           str(given->shape));
    }
    const bool is_input = std::ranges::any_of(inputs_, [&](const TensorView& in) { return ranges_meet(in, *given); });
    if (given->data && given->is_plain() && !is_input && given->device.is_gpu() == (gpu_ != nullptr))
      return at(gpu_ ? at_place("output " + quote(info.name), [&] { return in_place(*given); }) : given->data);
  }
  context_.claim(size);
  // What the caller gets is recycled only if its last use is known to be queued before the next.
  const bool is_ordered = has_stream_ || !stays_on_gpu_ || given;
  result.bytes = !gpu_        ? recycler_.allocate(size)
                 : is_ordered ? gpu_->recycler->allocate(size)
                              : gpu_->queue->allocate(size);
  return at(result.bytes.data());
}

void Transfers::deliver(Tensor& result, const TensorView* given) {
  const Bytes computed = result.bytes;
  const int64_t size = computed.size();
  if (given ? given->device.is_gpu() : stays_on_gpu_) {
    if (given && size > 0) gpu_->queue->copy(in_place(*given), computed.data(), size, abi::kOnDevice);
    result.device = gpu_->site.device;
    if (given) return;
    result.bytes = {{std::make_shared<Bytes>(computed), static_cast<char*>(gpu_->queue->handle_of(computed.data()))},
                    size};
    if (has_stream_ && !gpu_->site.is_capturing) result.bytes = track_result(result.bytes, gpu_->site, *gpu_->queue);
    return;
  }
  if (gpu_) {
    result.bytes = recycler_.allocate(size);
    if (size > 0) gpu_->queue->copy(result.bytes.data(), computed.data(), size, abi::kToHost);
  }
  if (given) copy_to_view(result, *given);
}

std::vector<Tensor> Transfers::finish() {
  for (size_t i = 0; i < results_.size(); ++i) {
    const TensorView* given = given_for(i);
    if (gpu_ || given) deliver(results_[i], given);
    if (given) results_[i].bytes = {};
  }
  if (gpu_) gpu_->queue->submit(!has_stream_ || crosses_streams_);
  held_.clear();
  return std::move(results_);
}

}  // namespace treadle
