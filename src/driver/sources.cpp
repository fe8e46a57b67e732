#include "driver/sources.h"

#include "onnx/external_files.h"

namespace treadle {

Sources sources_of(const OnnxSource& source, const onnx::ModelProto& model) {
  Sources sources;
  if (!source.path) return sources;
  sources.add(*source.path, "the model itself");
  for (const auto& [location, bytes] : model.external_files)
    sources.add(onnx::find_external_file(*source.path, location), "the model's external data");
  return sources;
}

}  // namespace treadle
