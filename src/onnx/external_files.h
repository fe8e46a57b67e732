#pragma once

#include <string>

namespace treadle::onnx {

/// The file that a model's external data names. A model must not be able to read the user's other files, so one that
/// lies outside the model's folder, by its name or through a link, is an `Error`.
std::string find_external_file(const std::string& model_path, const std::string& location);

}  // namespace treadle::onnx
