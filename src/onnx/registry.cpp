#include <map>

#include "onnx/call.h"
#include "onnx/import.h"

namespace treadle::onnx {
namespace {

const std::map<std::string_view, const Importer*>& importers() {
  static const auto table = [] {
    std::map<std::string_view, const Importer*> all;
    for (const auto family : {attention_importers(), blocked_importers(), fused_importers(), packed_importers(),
                              control_flow_importers(), elementwise_importers(), expert_importers(), image_importers(),
                              nn_importers(), norm_importers(), quantized_importers(), recurrent_importers(),
                              selection_importers(), sequence_importers(), signal_importers(), tensor_importers()}) {
      for (const Importer& importer : family) all[importer.op] = &importer;
    }
    return all;
  }();
  return table;
}

}  // namespace

const Importer* find_importer(std::string_view op) { return importers().contains(op) ? importers().at(op) : nullptr; }

std::vector<std::string> supported_ops() {
  std::vector<std::string> names;
  for (const auto& [name, importer] : importers()) names.emplace_back(name);
  return names;
}

}  // namespace treadle::onnx
