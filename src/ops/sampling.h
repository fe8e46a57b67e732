#pragma once

// Ops that read an (N, C, spatial...) tensor at positions that data gives.

#include "ops/resize.h"
#include "ops/window.h"

namespace treadle::ops {

enum class Border : uint8_t { Zeros, Edge, Reflect };

/// `grid` is (N, result's spatial..., axes): coordinates from -1 to 1, the last axis's first.
Value grid_sample(GraphBuilder& g, const Value& x, const Value& grid, Resampling::Filter filter, Border border,
                  bool aligns_corners);

/// Such a grid, from an affine map (N, axes, axes + 1) of a regular one with these sizes.
Value affine_grid(GraphBuilder& g, const Value& theta, const Exprs& sizes, bool aligns_corners);

/// A convolution whose taps move by `offsets`, (N, offset groups * taps * axes, result's spatial...), and are weighed
/// by `mask`, which may be absent.
Value deform_conv(GraphBuilder& g, const Value& x, const Value& weight, const Value& offsets, const Value& bias,
                  const Value& mask, Window window, int64_t groups, int64_t offset_groups);

}  // namespace treadle::ops
