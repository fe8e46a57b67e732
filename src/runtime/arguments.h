#pragma once

#include <optional>
#include <span>

#include "runtime/format/signature.h"
#include "support/tensor.h"

namespace treadle {

/// The position of `name` among `tensors`. If it is absent, the error lists the names; `role` is "input" or "output".
size_t index_of(const std::vector<TensorInfo>& tensors, std::string_view name, std::string_view role);

void check_input_count(const Signature& signature, size_t count);

/// Checks the count, dtypes and shapes of a call's inputs, and that each named dimension has one size.
void check_inputs(const Signature& signature, std::span<const TensorView> inputs);

/// Checks the dtypes of the caller's own output arrays, and that no two of their elements share memory.
void check_outputs(const Signature& signature, std::span<const std::optional<TensorView>> outputs);

/// Checks that each array is on the CPU, or plain and on one GPU of the model's kind. Returns one of the latter, if
/// any.
const TensorView* check_devices(const Signature& signature, std::span<const TensorView> inputs,
                                std::span<const std::optional<TensorView>> outputs);

}  // namespace treadle
