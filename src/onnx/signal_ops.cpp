// Fourier transforms, their windows, and random numbers.

#include "onnx/call.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/random.h"
#include "ops/signal.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

Results import_dft(const Call& c) {
  const Ints given = c.optional(2) ? c.constants(2) : Ints{c.integer("axis", c.opset >= 20 ? -2 : 1)};
  if (given.size() != 1) fail("one axis is needed, but {} are given", given.size());
  const Expr& own = c[0].shape()[normalize_axis(given[0], c[0].rank())];
  const bool is_inverse = c.flag("inverse");
  const bool is_one_sided = c.flag("onesided");
  return dft(c.g, c[0], given[0],
             c.optional(1)                ? c.size(1)
             : is_inverse && is_one_sided ? (own - 1) * 2
                                          : own,
             is_inverse, is_one_sided);
}

Results import_stft(const Call& c) {
  // PyTorch exports a real signal without the last axis.
  const Value signal = c[0].rank() == 2 ? expand_dims(c.g, c[0], {2}) : c[0];
  require_rank(signal, 3);
  require_same_dtype({signal, c.optional(2)});
  const Exprs& shape = signal.shape();
  const Expr step = c.size(1);
  const Expr length = c.optional(2) ? product(c[2].shape()) : c.optional(3) ? c.size(3) : shape[1];
  if (c.optional(2)) require_shape(c.g, c[2], {c.optional(3) ? c.size(3) : length});
  c.g.require((step > 0) & (length <= shape[1]), "frames of {} samples, {} apart, do not fit {}",
              {length, step, shape});
  const Value frames =
      c.g.compute("frames", {shape[0], (shape[1] - length) / step + 1, length, shape[2]}, [&](Indices i) {
        const Expr sample = signal({i[0], i[1] * step + i[2], i[3]});
        return c.optional(2) ? sample * c[2]({i[2]}) : sample;
      });
  return dft(c.g, frames, 2, length, false, c.flag("onesided", true));
}

Value window(const Call& c, const std::vector<double>& coefficients) {
  return cosine_window(c.g, c.size(0), c.flag("periodic", true), coefficients, c.dtype("output_datatype", DType::F32));
}

Results import_hamming(const Call& c) {
  const double level = c.opset >= 29 ? 0.54 : 25.0 / 46;
  return window(c, {c.real("alpha", level), -c.real("beta", 1 - level)});
}

/// `draw` * `scale` + `shift`, for the shape of an attribute or of the input.
Value random(const Call& c, decltype(&uniform) draw, double scale, double shift) {
  const DType dtype = c.dtype("dtype", c.optional(0) ? c[0].dtype() : DType::F32);
  if (!is_float(dtype)) fail("the dtype must be a float, not {}", str(dtype));
  const Value draws = draw(c.g, c.optional(0) ? c[0].shape() : to_exprs(c.attribute("shape").integers),
                           accumulator_type(dtype), c.optional_real("seed"));
  return elementwise(c.g, "scale", {draws}, [&](const Exprs& e) { return cast(dtype, e[0] * scale + shift); });
}

Results import_uniform(const Call& c) {
  return random(c, uniform, c.real("high", 1) - c.real("low", 0), c.real("low", 0));
}
Results import_normal(const Call& c) { return random(c, normal, c.real("scale", 1), c.real("mean", 0)); }

Results import_bernoulli(const Call& c) {
  const Value chances = widened(c.g, c[0]);
  const Value draws = uniform(c.g, chances.shape(), chances.dtype(), c.optional_real("seed"));
  return astype(c.g, primitive(c.g, "less", Op::Lt, {draws, chances}), c.dtype("dtype", c[0].dtype()));
}

constexpr Importer kImporters[] = {
    {"Bernoulli", import_bernoulli},
    {"BlackmanWindow", [](const Call& c) -> Results { return window(c, {0.42, -0.5, 0.08}); }},
    {"DFT", import_dft},
    {"HammingWindow", import_hamming},
    {"HannWindow", [](const Call& c) -> Results { return window(c, {0.5, -0.5}); }},
    {"MelWeightMatrix",
     [](const Call& c) -> Results {
       return mel_weights(c.g, c.size(0), c.size(1), c.scalar(2), c.scalar(3), c.scalar(4),
                          c.dtype("output_datatype", DType::F32));
     }},
    {"Multinomial",
     [](const Call& c) -> Results {
       return astype(c.g, multinomial(c.g, c[0], c.g.to_index(c.integer("sample_size", 1)), c.optional_real("seed")),
                     c.dtype("dtype", DType::I32));
     }},
    {"RandomNormal", import_normal},
    {"RandomNormalLike", import_normal},
    {"RandomUniform", import_uniform},
    {"RandomUniformLike", import_uniform},
    {"STFT", import_stft},
};

}  // namespace

std::span<const Importer> signal_importers() { return kImporters; }

}  // namespace treadle::onnx
