#include "onnx/call.h"
#include "ops/creation.h"
#include "ops/elementwise.h"
#include "ops/gather.h"
#include "ops/movement.h"
#include "ops/normalization.h"
#include "ops/reduction.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

Results import_layer_norm(const Call& c) {
  Values results = layer_norm(c.g, c[0], c[1], c.optional(2), c.integer("axis", -1), c.real("epsilon", 1e-5F));
  for (size_t i = 1; i < results.size() && i < c.node.outputs.size(); ++i)
    results[i] = astype(c.g, results[i], dtype_of(c.integer("stash_type", 1)));
  return results;
}

Results import_batch_norm(const Call& c) {
  const Value& x = c[0];
  if (x.rank() == 1) {
    Values results = c.as(c.node.op, {expand_dims(c.g, x, {1}), c[1], c[2], c[3], c[4]});
    results[0] = ravel(c.g, results[0]);
    return results;
  }
  const double epsilon = c.real("epsilon", 1e-5F);
  require_rank_at_least(x, 2);
  if (!c.flag("spatial", true)) {
    const auto flat = [&](size_t input) { return reshape(c.g, c[input], {-1}); };
    return reshape(c.g, batch_norm(c.g, flatten(c.g, x, 1), flat(1), flat(2), flat(3), flat(4), epsilon), x.shape());
  }
  if (!c.flag("training_mode", c.opset < 14 && c.wants(1))) return batch_norm(c.g, x, c[1], c[2], c[3], c[4], epsilon);
  Ints axes = axis_range(1, x.rank());
  axes[0] = 0;
  const Values own = standardize(c.g, x, axes, epsilon);
  const auto per_channel = [&](size_t input) {
    require_shape(c.g, c[input], {x.shape()[1]});
    return reshape(c.g, astype(c.g, c[input], own[0].dtype()), own[1].shape());
  };
  const Value result = add(c.g, multiply(c.g, own[0], per_channel(1)), per_channel(2));
  const double momentum = c.real("momentum", 0.9F);
  const auto running = [&](const Value& before, const Value& moment) {
    return elementwise(c.g, "running", {before, reshape(c.g, moment, {x.shape()[1]})}, [&](const Exprs& e) {
      return cast(e[0]->dtype, cast(e[1]->dtype, e[0]) * momentum + e[1] * (1 - momentum));
    });
  };
  return Values{astype(c.g, result, x.dtype()), running(c[3], own[1]), running(c[4], own[3])};
}

Results import_instance_norm(const Call& c) {
  require_rank_at_least(c[0], 2);
  return group_norm(c.g, c[0], c[1], c[2], c[0].shape()[1], c.real("epsilon", 1e-5F));
}

Results import_lp_norm(const Call& c) {
  const int64_t order = c.integer("p", 2);
  if (order != 1 && order != 2) fail("p must be 1 or 2, not {}", order);
  return lp_norm(c.g, c[0], static_cast<int>(order), {c.integer("axis", -1)});
}

Results import_mean_variance_norm(const Call& c) {
  const Ints axes = c.has("axes") ? c.integers("axes") : Ints{0, 2, 3};
  const Ints own = axes.empty() ? axis_range(0, c[0].rank()) : distinct_axes(axes, c[0].rank());
  return mean_variance_norm(c.g, c[0], own, c.real("epsilon", 1e-9F));
}

Results import_lrn(const Call& c) {
  require_rank_at_least(c[0], 2);
  const Value x = widened(c.g, c[0]);
  const int64_t size = c.integer("size");
  if (size < 1 || size > kMaxSize) fail("the size cannot be {}", size);
  const Value sums = c.g.reduce("lrn", x.shape(), Op::Add, {size}, [&](Indices i, Indices k) {
    const Exprs at = replaced(i, 1, i[1] + k[0] - (size - 1) / 2);
    return if_else((at[1] >= 0) & (at[1] < x.shape()[1]), x(at) * x(at), 0.0);
  });
  return elementwise(c.g, "normalize", {x, sums}, [&](const Exprs& e) {
    const Expr base = e[1] * (c.real("alpha", 1e-4F) / static_cast<double>(size)) + c.real("bias", 1);
    return cast(c[0].dtype(), e[0] * apply(Op::Exp, {apply(Op::Log, {base}) * -c.real("beta", 0.75)}));
  });
}

Results import_rms_norm(const Call& c) {
  return rms_norm(c.g, c[0], c[1], c.integer("axis", -1), c.real("epsilon", 1e-5F));
}

template <bool IsCentred>
Results import_skip_norm(const Call& c) {
  Value sum = add(c.g, c[0], c[1]);
  if (const Value bias = c.optional(IsCentred ? 4 : 3)) sum = add(c.g, sum, bias);
  const double epsilon = c.real("epsilon", 1e-12F);
  Values results =
      IsCentred ? layer_norm(c.g, sum, c[2], c.optional(3), -1, epsilon) : rms_norm(c.g, sum, c[2], -1, epsilon);
  if (!IsCentred) results.insert(results.begin() + 1, full(c.g, results[1].shape(), number(results[1].dtype(), 0)));
  results.push_back(sum);
  return results;
}

Results import_embed_norm(const Call& c) {
  c.has("mask_index_type");
  require_rank(c[0], 2);
  const Exprs& shape = c[0].shape();
  Value sum =
      add(c.g, take(c.g, c[2], c[0], 0), take(c.g, c[3], c.optional(8) ? c[8] : arange(c.g, 0, shape[1], 1), 0));
  if (c.optional(1)) sum = add(c.g, sum, take(c.g, c[4], c[1], 0));
  if (c.optional(7)) require_shape(c.g, c[7], shape);
  const Value lengths = c.g.reduce("lengths", {shape[0]}, Op::Add, {shape[1]}, [&](Indices i, Indices k) {
    return cast(DType::I32, c.optional(7) ? eq(c[7]({i[0], k[0]}), 1) : false);
  });
  return Values{layer_norm(c.g, sum, c[5], c[6], -1, c.real("epsilon", 1e-12F))[0], lengths, sum};
}

constexpr Importer kImporters[] = {
    {"BatchNormalization", import_batch_norm},
    {"GroupNormalization",
     [](const Call& c) -> Results {
       return group_norm(c.g, c[0], c[1], c[2], c.g.to_index(c.integer("num_groups")), c.real("epsilon", 1e-5F));
     }},
    {"InstanceNormalization", import_instance_norm},
    {"LRN", import_lrn},
    {"LayerNormalization", import_layer_norm},
    {"LpNormalization", import_lp_norm},
    {"MeanVarianceNormalization", import_mean_variance_norm},
    {"RMSNormalization", import_rms_norm},
    {"SimplifiedLayerNormalization", import_rms_norm},
    {"com.microsoft.EmbedLayerNormalization", import_embed_norm},
    {"com.microsoft.SkipLayerNormalization", import_skip_norm<true>},
    {"com.microsoft.SkipSimplifiedLayerNormalization", import_skip_norm<false>},
};

}  // namespace

std::span<const Importer> norm_importers() { return kImporters; }

}  // namespace treadle::onnx
