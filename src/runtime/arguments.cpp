#include "runtime/arguments.h"

#include <algorithm>

#include "runtime/overlap.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

std::string names_of(const std::vector<TensorInfo>& tensors) {
  return tensors.empty() ? "none" : join(tensors, [](const TensorInfo& tensor) { return quote(tensor.name); });
}

/// The first input axis with this name: the one that binds the symbol.
std::pair<size_t, size_t> first_use(const Signature& signature, const std::string& name) {
  for (size_t input = 0;; ++input) {
    const std::vector<Dimension>& shape = signature.inputs[input].shape;
    const auto found = std::ranges::find(shape, name, &Dimension::name);
    if (found != shape.end()) return {input, found - shape.begin()};
  }
}

}  // namespace

size_t index_of(const std::vector<TensorInfo>& tensors, std::string_view name, std::string_view role) {
  const auto found = std::ranges::find(tensors, name, &TensorInfo::name);
  if (found == tensors.end()) fail("the model has no {0} {1}; its {0}s are {2}", role, quote(name), names_of(tensors));
  return found - tensors.begin();
}

void check_input_count(const Signature& signature, size_t count) {
  if (count == signature.inputs.size()) return;
  fail("the model takes {} input{} ({}), but got {}", signature.inputs.size(), signature.inputs.size() == 1 ? "" : "s",
       names_of(signature.inputs), count);
}

void check_inputs(const Signature& signature, std::span<const TensorView> inputs) {
  check_input_count(signature, inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const TensorInfo& expected = signature.inputs[i];
    const TensorView& given = inputs[i];
    if (given.dtype != expected.dtype) {
      fail("input {}: expected dtype {}, but got {}", quote(expected.name), str(expected.dtype), str(given.dtype));
    }
    const auto fits = [](const Dimension& d, int64_t size) { return d.size < 0 || d.size == size; };
    if (!std::ranges::equal(expected.shape, given.shape, fits)) {
      fail("input {}: expected shape {}, but got {}", quote(expected.name), str(expected.shape), str(given.shape));
    }
    element_count(given.shape);
    for (size_t axis = 0; axis < given.shape.size(); ++axis) {
      const Dimension& dimension = expected.shape[axis];
      if (dimension.size >= 0) continue;
      const auto [input, first_axis] = first_use(signature, dimension.name);
      const int64_t bound = inputs[input].shape[first_axis];
      if (bound == given.shape[axis]) continue;
      fail(ErrorKind::DimensionMismatch, "input {}: dimension {} is {} here, but {} in input {}", quote(expected.name),
           quote(dimension.name), given.shape[axis], bound, quote(signature.inputs[input].name));
    }
  }
}

void check_outputs(const Signature& signature, std::span<const std::optional<TensorView>> outputs) {
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::optional<TensorView>& given = outputs[i];
    if (!given) continue;
    const TensorInfo& expected = signature.outputs[i];
    if (given->dtype != expected.dtype) {
      fail("output {}: the result has dtype {}, but the array given for it has {}", quote(expected.name),
           str(expected.dtype), str(given->dtype));
    }
    if (overlaps_itself(*given)) {
      fail("output {}: elements of the array given for it overlap in memory, as its shape is {} and its strides {}",
           quote(expected.name), str(given->shape), str(given->strides));
    }
    for (size_t j = 0; j < i; ++j) {
      const std::optional<TensorView>& other = outputs[j];
      if (!other || !overlap(*other, *given)) continue;
      fail("the arrays given for outputs {} and {} overlap", quote(signature.outputs[j].name), quote(expected.name));
    }
  }
}

const TensorView* check_devices(const Signature& signature, std::span<const TensorView> inputs,
                                std::span<const std::optional<TensorView>> outputs) {
  const TensorView* found = nullptr;
  const auto check = [&](const TensorView& array, const char* role, const TensorInfo& info) {
    if (!array.device.is_gpu()) return;
    at_place(fmt::format("{} {}", role, quote(info.name)), [&] {
      if (array.device.kind != signature.device)
        fail("it is in the memory of {}, but the model was compiled for {}", str(array.device.kind),
             target_of(signature));
      if (found && found->device != array.device)
        fail("it is on GPU {}, but another array is on GPU {}", array.device.id, found->device.id);
      if (!array.is_plain() && array.bytes() > 0)
        fail("an array on a GPU must be row-major, and aligned to its elements");
    });
    if (!found || !found->data) found = &array;
  };
  for (size_t i = 0; i < inputs.size(); ++i) check(inputs[i], "input", signature.inputs[i]);
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i]) check(*outputs[i], "output", signature.outputs[i]);
  }
  return found;
}

}  // namespace treadle
