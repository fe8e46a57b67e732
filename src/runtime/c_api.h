#pragma once

// What the parts of the C API share.

#include <treadle/treadle.h>

#include <algorithm>
#include <cstring>

#include "runtime/format/image.h"
#include "support/error.h"
#include "support/tensor.h"

namespace treadle::c_api {

/// For `treadle_last_error`.
void remember_error(const char* message) noexcept;

/// Returns what `work` does, or if it throws, null or zero.
template <class Work>
auto guarded(Work work) noexcept -> decltype(work()) {
  try {
    return work();
  } catch (const std::exception& error) {
    remember_error(message_of(error));
  } catch (...) {
    remember_error("an unknown exception");
  }
  return {};
}

template <class T>
T* given(T* pointer, const char* name) {
  if (!pointer) fail("{} is NULL", name);
  return pointer;
}

/// The caller's header may be older or newer than this library. A field that it lacks is zero.
template <class Options>
Options read_options(const Options* options) {
  Options known{};
  if (!options) return known;
  constexpr size_t kLargest = 4096;
  if (options->size < sizeof options->size || options->size > kLargest)
    fail("set the options' size to their sizeof; it is {}", options->size);
  const auto* bytes = reinterpret_cast<const char*>(options);
  const size_t shared = std::min(options->size, sizeof known);
  if (std::any_of(bytes + shared, bytes + options->size, [](char byte) { return byte != 0; }))
    fail("the options use a field that Treadle {} does not have", treadle_version());
  std::memcpy(&known, bytes, shared);
  return known;
}

TensorView view_of(const TreadleTensor& tensor);
/// It points into `tensor`.
TreadleTensor to_c(const Tensor& tensor);

TreadleModel* make_model(Image image, const TreadleLoadOptions& options);

}  // namespace treadle::c_api
