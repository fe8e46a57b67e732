#pragma once

// A call with a stream returns results that the GPU may not have written yet. These functions keep track of them, so
// that work on another stream can wait.

#include "runtime/gpu/gpu.h"

namespace treadle {

/// The same bytes, whose data is a DLPack handle, known as the work of `queue` at `site` for as long as they live.
Bytes track_result(const Bytes& result, const Site& site, const Queue& queue);

/// If `array` is in a result of another stream than `reader`'s, waits for that stream and returns true.
bool await_result(const TensorView& array, const Site& reader);

}  // namespace treadle
