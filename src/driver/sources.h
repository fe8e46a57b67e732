#pragma once

#include "driver/compile.h"

namespace treadle {

/// The model's own file, and those of its external data. `model` was read from `source`.
Sources sources_of(const OnnxSource& source, const onnx::ModelProto& model);

}  // namespace treadle
