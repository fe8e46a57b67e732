// Attention and rotary embeddings: ONNX's, and those of ONNX Runtime.

#include "ir/printer.h"
#include "onnx/call.h"
#include "ops/activations.h"
#include "ops/attention.h"
#include "ops/creation.h"
#include "ops/elementwise.h"
#include "ops/gather.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/normalization.h"
#include "ops/transformer.h"
#include "support/error.h"

namespace treadle::onnx {
namespace {

using namespace ops;

Expr count(const Call& c, const char* name) { return c.g.to_index(c.integer(name)); }

/// ONNX Runtime writes a scale of 0 for the default one.
std::optional<double> scale_of(const Call& c) {
  return c.real("scale", 0) == 0 && !c.node.domain.empty() ? std::nullopt : c.optional_real("scale");
}

/// What `b` hides stays hidden, whatever `a` holds there.
Value sum_of(GraphBuilder& g, const Value& a, const Value& b) { return a && b ? masked_scores(g, a, b) : a ? a : b; }

Value with_past(GraphBuilder& g, const Value& past, const Value& x) { return past ? concatenate(g, {past, x}, 2) : x; }

Value with_bias(GraphBuilder& g, const Value& scores, const Value& bias) {
  if (bias) require_broadcastable(g, bias, scores.shape());
  return sum_of(g, scores, bias);
}

Results import_attention(const Call& c) {
  GraphBuilder& g = c.g;
  c.has("softmax_precision");  // It is never less than float32.
  const bool is_flat = c[0].rank() == 3;
  const auto heads = [&](size_t input, const char* name) {
    return c.has(name) && is_flat ? split_heads(g, c[input], count(c, name)) : c[input];
  };
  const Value queries = heads(0, "q_num_heads");
  const Value keys = with_past(g, c.optional(4), heads(1, "kv_num_heads"));
  const Value values = with_past(g, c.optional(5), heads(2, "kv_num_heads"));
  const Value scores = attention_scores(g, queries, keys, scale_of(c));
  const Value capped = soft_cap(g, scores, c.real("softcap", 0));

  Value bias = c.optional(3) ? as_bias(g, c[3], scores.dtype()) : Value();
  if (bias && bias.rank() > 0) {
    // A mask that is too short hides the last keys.
    const Exprs none(bias.rank(), 0);
    bias = pad(g, bias, none, replaced(none, bias.rank() - 1, max(keys.shape()[2] - bias.shape().back(), 0)),
               identity_of(Op::Max, bias.dtype()));
  }
  const int64_t ahead = c.integer("right_window_size", -1);
  Visibility visibility{c.integer("left_window_size", -1), c.flag("is_causal") ? 0 : ahead};
  if (c.optional(6)) {
    require_shape(g, c[6], {queries.shape()[0]});
    visibility.keys = [&](const Expr& batch) { return cast(DType::I64, c[6]({batch})); };
  }
  visibility.first = [&](const Expr& batch) {
    return c.optional(4) ? c[4].shape()[2] : c.optional(6) ? visibility.keys(batch) - queries.shape()[2] : 0;
  };
  bias = sum_of(g, bias, visibility_bias(g, scores, visibility));
  const Value logits = with_bias(g, capped, bias);
  const Value probabilities = softmax(g, logits, {-1});
  const Value result = zero_hidden_rows(g, weighted_values(g, probabilities, values, bias ? logits : Value()), bias);

  const int64_t mode = c.integer("qk_matmul_output_mode", 0);
  if (mode < 0 || mode > 3) fail("qk_matmul_output_mode cannot be {}", mode);
  const Value shown = !c.wants(3) ? Value()
                      : mode == 3 ? zero_hidden_rows(g, probabilities, bias)
                      : mode == 2 ? logits
                      : mode == 1 ? capped
                                  : scores;
  return Values{is_flat ? join_heads(g, result) : result, keys, values,
                shown ? astype(g, shown, queries.dtype()) : shown};
}

Results import_flex_attention(const Call& c) {
  const auto modified = [&](const char* name, const Value& x) {
    Value result = c.has(name) ? c.import_subgraph(c.g, c.graph(name, 1, 1), {x})[0] : x;
    require_shape(c.g, result, x.shape());
    return result;
  };
  const Value scores = attention_scores(c.g, c[0], c[1], c.optional_real("scale"));
  const Value logits = modified("score_mod", astype(c.g, scores, c.dtype("softmax_precision", scores.dtype())));
  return weighted_values(c.g, modified("prob_mod", softmax(c.g, logits, {-1})), c[2]);
}

/// `x` has its heads apart or not. The angles are for each token, or else looked up at `positions`.
Value rotary(const Call& c, const Value& x, const Value& positions, const Value& cosines, const Value& sines,
             const char* flag) {
  require_rank(cosines, positions ? 2 : 3);
  const Expr width = cosines.shape().back() * 2;
  if (const int64_t given = c.integer("rotary_embedding_dim", 0))
    c.g.require(eq(width, given), "{} elements are to be rotated, but the tables are for {}", {Expr(given), width});
  const auto angles = [&](const Value& table) { return positions ? take(c.g, table, positions, 0) : table; };
  const bool has_count = c.integer("num_heads", 0) != 0;
  const Value heads = x.rank() == 3 ? split_heads(c.g, x, has_count ? count(c, "num_heads") : x.shape()[2] / width) : x;
  const Value rotated = rotary_embedding(c.g, heads, angles(cosines), angles(sines), c.flag(flag));
  return x.rank() == 3 ? join_heads(c.g, rotated) : rotated;
}

Results import_runtime_rotary(const Call& c) {
  c.require_default("is_packed_batching");
  if (c.real("scale", 1) != 1) fail("scale={} is not supported", c.real("scale", 1));
  require_rank_at_least(c[0], 3);
  // One number is the position of the first token.
  const Value positions =
      c[1].rank() == 2 ? c[1] : expand_dims(c.g, arange(c.g, c.size(1), c.size(1) + c[0].shape().end()[-2], 1), {0});
  return rotary(c, c[0], positions, c[2], c[3], "interleaved");
}

/// A mask of ONNX Runtime's: the number of keys for each batch and maybe the first, or a flag for each key, or for each
/// query and key.
Value padding_bias(const Call& c, const Value& mask, const Value& scores) {
  const double filter = c.real("mask_filter_value", -10000);
  if (!mask) return {};
  require_integer(mask);
  const Exprs& shape = scores.shape();
  const auto bias = [&](const Expr& sees) { return select(sees, number(scores.dtype(), 0), filter); };
  if (mask.rank() != 1) {
    const Value flags = expand_dims(c.g, mask, mask.rank() == 2 ? Ints{1, 2} : Ints{1});
    return elementwise(c.g, "mask", {flags}, [&](const Exprs& e) { return bias(e[0] > 0); });
  }
  const Expr has_starts = eq(mask.shape()[0], shape[0] * 2);
  // The longest form goes on with offsets, which only a packed batch needs.
  c.g.require(has_starts | eq(mask.shape()[0], shape[0]) | eq(mask.shape()[0], shape[0] * 3 + 2),
              "a mask of shape {} does not fit a batch of {}", {mask.shape(), shape[0]});
  return c.g.compute("mask", {shape[0], 1, 1, shape[3]}, [&](Indices i) {
    const auto entry = [&](const Expr& at) { return cast(DType::I64, mask({at})); };
    return bias((i[3] < entry(i[0])) & (i[3] >= if_else(has_starts, entry(i[0] + shape[0]), 0)));
  });
}

/// Query i sees the past and the first i + 1 new keys. The last query sees every key, however many are new.
Value unidirectional_bias(GraphBuilder& g, const Value& scores, const Expr& past) {
  const Exprs& shape = scores.shape();
  if (g.facts().proves_equal(past + shape[2], shape[3]))
    return visibility_bias(g, scores, {-1, 0, [&](const Expr&) { return past; }});
  return as_bias(g,
                 g.compute("visibility", part(shape, 2),
                           [&](Indices i) { return (i[1] <= past + i[0]) | eq(i[0], shape[2] - 1); }),
                 scores.dtype());
}

/// The keys and the values start with `past` old ones.
Value runtime_attention(const Call& c, const Value& queries, const Value& keys, const Value& values, const Expr& past,
                        const Value& mask, const Value& extra) {
  const Value scores = attention_scores(c.g, queries, keys, scale_of(c));
  Value bias = padding_bias(c, mask, scores);
  if (c.flag("unidirectional")) bias = sum_of(c.g, bias, unidirectional_bias(c.g, scores, past));
  if (extra) bias = sum_of(c.g, widened(c.g, extra), bias);
  const Value logits = with_bias(c.g, scores, bias);
  return join_heads(c.g, weighted_values(c.g, softmax(c.g, logits, {-1}), values, bias ? logits : Value()));
}

/// `all` has the queries, the keys and the values side by side. `cache` stacks the past keys and values.
Results attend_to_projections(const Call& c, const Value& all, const Value& mask, const Value& cache,
                              const Value& extra) {
  c.require_default("do_rotary");
  c.has("rotary_embedding_dim");  // It counts only with do_rotary.
  c.require_default("past_present_share_buffer");
  const Exprs sizes = c.has("qkv_hidden_sizes") ? *c.sizes("qkv_hidden_sizes", 0) : Exprs(3, all.shape().back() / 3);
  if (sizes.size() != 3) fail("qkv_hidden_sizes must have 3 entries");
  Values parts = split(c.g, all, -1, sizes);
  for (Value& part : parts) part = split_heads(c.g, part, count(c, "num_heads"));
  if (cache) {
    require_rank(cache, 5);
    require_shape(c.g, cache, replaced(cache.shape(), 0, 2));
    for (int i : {1, 2}) parts[i] = with_past(c.g, slice_at(c.g, cache, i - 1), parts[i]);
  }
  const Value present =
      c.wants(1) ? concatenate(c.g, {expand_dims(c.g, parts[1], {0}), expand_dims(c.g, parts[2], {0})}, 0) : Value();
  const Expr past = cache ? cache.shape()[3] : 0;
  return Values{runtime_attention(c, parts[0], parts[1], parts[2], past, mask, extra), present};
}

Results import_projected_attention(const Call& c) {
  c.require_absent(6, {"past_sequence_length"});
  return attend_to_projections(c, gemm(c.g, c[0], c[1], c.optional(2), 1, 1), c.optional(3), c.optional(4),
                               c.optional(5));
}

Results import_quantized_attention(const Call& c) {
  const Value all =
      c.as("com.microsoft.MatMulIntegerToFloat", {c[0], c[1], c[3], c[4], c.optional(6), c.optional(7), c[2]})[0];
  return attend_to_projections(c, all, c.optional(5), c.optional(8), {});
}

Results import_multi_head_attention(const Call& c) {
  c.require_absent(8, {"past_sequence_length", "cache_indirection"});
  if (c[0].rank() == 5 || c[1].rank() == 5) fail("packed queries, keys and values are not supported");
  require_rank(c[0], 3);
  Values parts = {c[0], c[1], c[2]};
  const Expr& width = c[0].shape()[2];
  for (int i = 0; i < 3; ++i) {
    // Keys and values whose heads are apart have their bias already.
    if (parts[i].rank() == 4) {
      c.require_absent(6, {"past_key, beside keys of 4 dimensions", "past_value, beside values of 4 dimensions"});
      continue;
    }
    if (c.optional(3))
      parts[i] = add(c.g, parts[i], slice(c.g, c[3], {{0, width * i, i == 2 ? kMaxSize : width * (i + 1)}}));
    parts[i] = split_heads(c.g, parts[i], count(c, "num_heads"));
    if (i > 0) parts[i] = with_past(c.g, c.optional(5 + i), parts[i]);
  }
  const Expr past = c.optional(6) ? c[6].shape()[2] : 0;
  return Values{runtime_attention(c, parts[0], parts[1], parts[2], past, c.optional(4), c.optional(5)), parts[1],
                parts[2]};
}

void refuse_rare_grouped_options(const Call& c) {
  c.require_absent(12, {"k_scale", "v_scale", "q_norm_weight", "k_norm_weight", "query_seqlens"});
  for (const char* name : {"qk_output", "sliding_window_cache", "kv_cache_bit_width"}) c.require_default(name);
  for (const char* name : {"k_quant_type", "v_quant_type"}) c.choice(name, {"NONE"});
  // These count only with the weights of the norms.
  for (const char* name : {"qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"}) c.has(name);
}

/// The position of each of (batch, tokens). Of a prompt's given positions, only the very first counts.
Value grouped_positions(const Call& c, const Exprs& tokens, const Value& starts, const Expr& is_prompt) {
  if (!c.optional(9)) return c.g.compute("positions", tokens, [&](Indices i) { return starts({i[0]}) + i[1]; });
  require_integer(c[9]);
  require_broadcastable(c.g, c[9], tokens);
  const Value given = astype(c.g, expand(c.g, c[9], tokens), DType::I64);
  return c.g.compute("positions", tokens, [&](Indices i) { return select(is_prompt, given({0, 0}) + i[1], given(i)); });
}

/// `result` as it is if each head's softmax has one more logit, the sink, whose value is 0.
Value with_sinks(const Call& c, const Value& result, const Value& logits) {
  GraphBuilder& g = c.g;
  Value excess = log_sum_exp(g, logits, {-1}, true);
  if (c.optional(11)) {
    require_shape(g, c[11], {logits.shape()[1]});
    excess = subtract(g, excess, expand_dims(g, astype(g, c[11], excess.dtype()), {1, 2}));
  }
  return astype(g, multiply(g, astype(g, result, excess.dtype()), sigmoid(g, excess)), result.dtype());
}

/// Each batch's first query is at `starts`, and its last key at `last`. The cache may go on past `total`.
Value grouped_attention(const Call& c, const Values& parts, const Value& starts, const Value& last, const Expr& total) {
  GraphBuilder& g = c.g;
  const Value scores = soft_cap(g, attention_scores(g, parts[0], parts[1], scale_of(c)), c.real("softcap", 0));
  const int64_t window = std::min(c.integer("local_window_size", -1), kMaxSize);
  const bool is_causal = c.flag("causal", true);
  if (!is_causal) c.require_default("local_window_size", -1);
  const auto first = [&](const Expr& batch) { return starts({batch}); };
  const auto keys = [&](const Expr& batch) { return cast(DType::I64, last({batch})) + 1; };
  Value bias = visibility_bias(g, scores, {window > 0 ? window - 1 : -1, is_causal ? 0 : -1, first, keys});
  if (const Value extra = c.optional(10)) {
    require_rank(extra, 4);
    g.require(extra.shape()[3] >= total, "the bias {} does not cover {} keys", {extra.shape(), total});
    const Exprs none(4, 0);
    const Exprs rest = replaced(none, 3, scores.shape()[3] - extra.shape()[3]);
    bias = sum_of(g, widened(g, pad(g, extra, none, rest, number(extra.dtype(), 0))), bias);
  }
  const Value logits = with_bias(g, scores, bias);
  Value result = weighted_values(g, softmax(g, logits, {-1}), parts[2], logits);
  if (c.integer("smooth_softmax", -1) == 1 || c.optional(11)) result = with_sinks(c, result, logits);
  if (window < 0) return result;
  // A prompt's padding may be too far from the last key to see any.
  return g.compute("unless_hidden", result.shape(), [&](Indices i) {
    return select((first(i[0]) + i[2] - window + 1 < keys(i[0])) & (window > 0), result(i), number(result.dtype(), 0));
  });
}

Results import_group_query_attention(const Call& c) {
  GraphBuilder& g = c.g;
  refuse_rare_grouped_options(c);
  const Expr heads = count(c, "num_heads");
  const Expr shared = count(c, "kv_num_heads");
  Values parts = c.optional(1)
                     ? Values{split_heads(g, c[0], heads), split_heads(g, c[1], shared), split_heads(g, c[2], shared)}
                     : split(g, split_heads(g, c[0], heads + shared * 2), 1, {heads, shared, shared});
  const Exprs tokens = part(c[0].shape(), 0, 2);
  const Expr total = c.size(6);
  const Expr room = c.optional(3) && c[3].rank() == 4 ? c[3].shape()[2] : 0;
  require_integer(c[5]);
  const Value last = reshape(g, c[5], {tokens[0]});
  // Each batch's new tokens follow its own past. A prompt has none.
  const Value starts = table(g, "starts", {tokens[0]}, [&](Indices i) {
    const Expr start = select(eq(tokens[1], total), 0, cast(DType::I64, last(i)) + 1 - tokens[1]);
    return g.checked((start >= 0) & (start <= room) & (start + tokens[1] <= max(total, room)), start,
                     "{} new tokens cannot follow {} of a cache of {}", {tokens[1], start, room});
  });
  const Value positions = grouped_positions(c, tokens, starts, eq(tokens[1], total));
  const bool has_rope = c.flag("do_rotary");
  c.has("rotary_interleaved");
  for (size_t i = 0; has_rope && i < 2; ++i)
    parts[i] = rotary(c, parts[i], positions, c[7], c[8], "rotary_interleaved");
  for (size_t which : {1, 2}) {
    const Value fresh = parts[which];
    const Value past = c.optional(which + 2);
    require_shape(g, fresh, {tokens[0], shared, tokens[1], parts[0].shape()[3]});
    require_same_dtype({fresh, past});
    if (past || !is_int(room, 0)) require_shape(g, c[which + 2], replaced(fresh.shape(), 2, room));
    parts[which] = g.compute("update_cache", replaced(fresh.shape(), 2, max(total, room)), [&](Indices i) {
      const Expr step = i[2] - starts({i[0]});
      const Expr newer = if_else(step < tokens[1], fresh(replaced(i, 2, step)), number(fresh.dtype(), 0));
      return past ? if_else(step < 0, past(i), newer) : newer;
    });
  }
  return Values{join_heads(g, grouped_attention(c, parts, starts, last, total)), parts[1], parts[2]};
}

constexpr Importer kImporters[] = {
    {"Attention", import_attention},
    {"RotaryEmbedding",
     [](const Call& c) -> Results { return rotary(c, c[0], c.optional(3), c[1], c[2], "interleaved"); }},
    {"ai.onnx.preview.FlexAttention", import_flex_attention},
    {"com.microsoft.Attention", import_projected_attention},
    {"com.microsoft.GroupQueryAttention", import_group_query_attention},
    {"com.microsoft.MultiHeadAttention", import_multi_head_attention},
    {"com.microsoft.QAttention", import_quantized_attention},
    {"com.microsoft.RotaryEmbedding", import_runtime_rotary},
};

}  // namespace

std::span<const Importer> attention_importers() { return kImporters; }

}  // namespace treadle::onnx
