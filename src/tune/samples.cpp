#include "tune/samples.h"

#include <random>

#include "runtime/arguments.h"

namespace treadle::tune {
namespace {

/// Floats and bytes are random. Other integers, and bools, are 1: a valid token id, divisor or attention mask.
Tensor make_up(DType dtype, const std::vector<int64_t>& shape, size_t seed) {
  Tensor tensor = Tensor::allocate(dtype, shape);
  std::mt19937 random(seed);
  std::normal_distribution<double> normal;
  const bool is_byte = dtype == DType::I8 || dtype == DType::U8;
  for (int64_t i = 0; i < tensor.count(); ++i)
    tensor.set(i, {.i = is_byte ? 1 + static_cast<int64_t>(random() % 127) : 1, .f = normal(random)});
  return tensor;
}

}  // namespace

std::vector<Tensor> complete_inputs(const Signature& signature, std::vector<std::optional<Tensor>> given, Pins pins,
                                    const std::function<int64_t(const std::string&)>& size_of) {
  auto& [sizes, shapes] = pins;
  given.resize(signature.inputs.size());
  for (size_t i = 0; i < given.size(); ++i) {
    if (const std::optional<Tensor>& tensor = given[i]) shapes[signature.inputs[i].name] = tensor->shape;
  }
  for (const auto& [name, shape] : shapes) {
    const std::vector<Dimension>& dimensions = signature.inputs[index_of(signature.inputs, name, "input")].shape;
    for (size_t axis = 0; axis < std::min(shape.size(), dimensions.size()); ++axis)
      sizes.emplace(dimensions[axis].name, shape[axis]);
  }
  std::vector<Tensor> inputs;
  for (const std::optional<Tensor>& tensor : given) {
    const TensorInfo& info = signature.inputs[inputs.size()];
    std::vector<int64_t> shape;
    for (const Dimension& dimension : info.shape) {
      if (dimension.size < 0 && !sizes.contains(dimension.name)) sizes[dimension.name] = size_of(dimension.name);
      shape.push_back(dimension.size < 0 ? sizes[dimension.name] : dimension.size);
    }
    inputs.push_back(
        tensor ? *tensor : make_up(info.dtype, shapes.contains(info.name) ? shapes[info.name] : shape, inputs.size()));
  }
  return inputs;
}

}  // namespace treadle::tune
