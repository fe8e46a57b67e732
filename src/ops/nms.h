#pragma once
// Non-maximum suppression: boxes are taken by falling score, and each is kept unless it overlaps a kept one too much.

#include "ops/common.h"

namespace treadle::ops {

/// Whether one box rules out another. Each is its low corner, its high corner and its area, and maybe a label.
Expr suppresses(const Exprs& kept, const Exprs& candidate, const Expr& threshold);

/// torchvision's: the positions of the kept boxes, each (x1, y1, x2, y2). If `labels` is given, only boxes with the
/// same one compete.
Value nms(GraphBuilder& g, const Value& boxes, const Value& scores, const Value& labels, double threshold);

struct ClassNms {
  Expr most;  ///< Boxes to keep for each class.
  Expr overlap_threshold;
  Expr score_threshold;      ///< May be null.
  bool has_centres = false;  ///< A box is a centre and a size, not two opposite corners.
};

/// ONNX's: for boxes (batch, count, 4) and scores (batch, classes, count), a row (batch, class, box) for each kept one.
Value nms_by_class(GraphBuilder& g, const Value& boxes, const Value& scores, const ClassNms& options);

}  // namespace treadle::ops
