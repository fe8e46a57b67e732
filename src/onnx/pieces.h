#pragma once

// Between a tensor and a sequence of its pieces, for any number of them, in time that is linear in the tensor's size.

#include "onnx/containers.h"

namespace treadle::onnx {

/// `count` pieces of `size` along the axis. The last has what is left. With `drops_axis`, the size must be 1.
Container split_evenly(GraphBuilder& g, const Value& x, int axis, const Expr& size, const Expr& count, bool drops_axis);
/// A piece for each of `lengths`.
Container split_by(GraphBuilder& g, const Value& x, int axis, const Value& lengths);

Value concatenate_items(GraphBuilder& g, const Container& sequence, int64_t axis);
/// Along a new first axis.
Value stack_items(GraphBuilder& g, const Container& sequence);

}  // namespace treadle::onnx
