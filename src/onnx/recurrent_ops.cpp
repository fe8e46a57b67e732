// Recurrent layers. What does not depend on the state is computed for all the steps at once, before the loop.

#include <algorithm>

#include "onnx/call.h"
#include "ops/activations.h"
#include "ops/creation.h"
#include "ops/elementwise.h"
#include "ops/gather.h"
#include "ops/linear_algebra.h"
#include "ops/matmul.h"
#include "ops/movement.h"
#include "ops/quantization.h"
#include "ops/transformer.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::onnx {
namespace {

using namespace ops;

using Activation = std::function<Value(GraphBuilder&, const Value&)>;

/// Each takes as many of the alphas and betas as it has parameters.
std::vector<Activation> activations_of(const Call& c, std::vector<std::string> names) {
  if (c.has("activations")) {
    if (c.attribute("activations").texts.size() < names.size()) fail("it needs {} activations", names.size());
    std::copy_n(c.attribute("activations").texts.begin(), names.size(), names.begin());
  }
  size_t used[2] = {0, 0};
  const auto next = [&](size_t which, double otherwise) {
    const char* name = which == 0 ? "activation_alpha" : "activation_beta";
    return c.has(name) && used[which] < c.attribute(name).reals.size() ? c.attribute(name).reals[used[which]++]
                                                                       : otherwise;
  };
  c.has("activation_alpha");
  c.has("activation_beta");
  std::vector<Activation> all;
  for (std::string name : names) {
    for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
    const bool has_beta = name == "affine" || name == "scaledtanh" || name == "hardsigmoid";
    const bool has_alpha = has_beta || name == "leakyrelu" || name == "thresholdedrelu" || name == "elu";
    const double alpha = has_alpha ? next(0, name == "leakyrelu" ? 0.01F : name == "hardsigmoid" ? 0.2F : 1) : 1;
    const double beta = has_beta ? next(1, name == "hardsigmoid" ? 0.5 : name == "affine" ? 0 : 1) : 1;
    all.emplace_back([=](GraphBuilder& g, const Value& x) {
      if (name == "sigmoid") return sigmoid(g, x);
      if (name == "relu") return relu(g, x);
      if (name == "leakyrelu") return leaky_relu(g, x, alpha);
      if (name == "hardsigmoid") return hard_sigmoid(g, x, alpha, beta);
      if (name == "elu") return elu(g, x, alpha, 1, 1);
      if (name == "thresholdedrelu") return thresholded_relu(g, x, alpha);
      if (name == "softsign") return softsign(g, x);
      if (name == "softplus") return softplus(g, x);
      return float_function(g, name, x, [&](const Expr& e) {
        if (name == "tanh" || name == "scaledtanh") return apply(Op::Tanh, {e * beta}) * alpha;
        if (name != "affine") fail("the activation {} is not supported", quote(name));
        return e * alpha + beta;
      });
    });
  }
  return all;
}

/// One direction's weights, as (inputs, gates * size). If they have a scale, they are bytes.
struct Projection {
  Value weights;
  Value bias;
  Value scale;
  Value zero;

  /// Bytes meet an input that is quantized by its own range.
  Value operator()(GraphBuilder& g, const Value& x) const {
    if (!scale) return gemm(g, x, weights, bias, 1, 1);
    const Values own = quantize_dynamically(g, x);
    const Value codes = centred(g, own[0], own[2]);
    const Value sums = astype(g, matmul(g, codes, centred(g, weights, zero)), DType::F32);
    return add(g, multiply(g, sums, multiply(g, own[1], scale)), bias);
  }
};

/// One direction's parameters, for a step to use.
struct Cell {
  const Call& c;
  Expr size;
  Projection recurrence;
  Value peepholes;
  std::span<const Activation> functions;

  Value gate(GraphBuilder& g, const Value& all, int first, int count = 1) const {
    return slice(g, all, {{-1, size * first, size * (first + count)}});
  }

  Value activate(GraphBuilder& g, size_t which, const Value& x) const {
    const auto limit = c.optional_real("clip");
    return functions[which](g, limit ? clip(g, x, g.scalar(x.dtype(), -*limit), g.scalar(x.dtype(), *limit)) : x);
  }

  Value recur(GraphBuilder& g, const Value& hidden, int first, int count) const {
    return gemm(g, hidden, gate(g, recurrence.weights, first, count), gate(g, recurrence.bias, first, count), 1, 1);
  }
};

Value lerp(GraphBuilder& g, const Value& share, const Value& a, const Value& b) {
  return elementwise(g, "mix", {share, a, b}, [](const Exprs& e) { return e[0] * e[1] + (1.0 - e[0]) * e[2]; });
}

Values rnn_step(GraphBuilder& g, const Cell& cell, const Value& input, const Values& state) {
  return {cell.activate(g, 0, add(g, input, cell.recur(g, state[0], 0, 1)))};
}

Values gru_step(GraphBuilder& g, const Cell& cell, const Value& input, const Values& state) {
  const bool resets_late = cell.c.flag("linear_before_reset");
  const Value own = cell.recur(g, state[0], 0, resets_late ? 3 : 2);
  const Value gates = cell.activate(g, 0, add(g, cell.gate(g, input, 0, 2), cell.gate(g, own, 0, 2)));
  const Value reset = cell.gate(g, gates, 1);
  const Value memory =
      resets_late ? multiply(g, reset, cell.gate(g, own, 2)) : cell.recur(g, multiply(g, reset, state[0]), 2, 1);
  return {lerp(g, cell.gate(g, gates, 0), state[0], cell.activate(g, 1, add(g, cell.gate(g, input, 2), memory)))};
}

Values lstm_step(GraphBuilder& g, const Cell& cell, const Value& input, const Values& state) {
  const Value sums = add(g, input, cell.recurrence(g, state[0]));
  const auto gate = [&](int which, const Value& memory) {
    const Value sum = cell.gate(g, sums, which);
    return cell.activate(g, 0,
                         cell.peepholes ? add(g, sum, multiply(g, cell.gate(g, cell.peepholes, which), memory)) : sum);
  };
  const Value admits = gate(0, state[1]);
  const Value news = cell.activate(g, 1, cell.gate(g, sums, 3));
  const Value memory = cell.c.flag("input_forget")
                           ? lerp(g, admits, news, state[1])
                           : add(g, multiply(g, gate(2, state[1]), state[1]), multiply(g, admits, news));
  return {multiply(g, gate(1, memory), cell.functions[2](g, memory)), memory};
}

/// A batch with no steps ends in a state of zeros, as in ONNX Runtime, and not in its initial one.
Value zero_if_no_steps(GraphBuilder& g, const Value& state, const Value& lengths) {
  return g.compute("unless_empty", state.shape(),
                   [&](Indices i) { return select(lengths({i[0]}) > 0, state(i), number(state.dtype(), 0)); });
}

/// Quantized weights have their last two axes swapped, and their scales and zero points are the inputs from 8 on.
Results recurrent(const Call& c, int gates, const std::vector<std::string>& usual, decltype(&rnn_step) step,
                  bool is_quantized = false) {
  GraphBuilder& g = c.g;
  const size_t direction = c.choice("direction", {"forward", "reverse", "bidirectional"});
  const int directions = direction == 2 ? 2 : 1;
  const bool is_batch_first = c.flag("layout");
  require_rank(c[0], 3);
  require_rank(c[2], 3);
  const auto time_first = [&](const Value& x) { return widened(g, is_batch_first ? move_axis(g, x, 1, 0) : x); };
  const Value x = time_first(c[0]);
  const Expr size = c.has("hidden_size") ? g.to_index(c.integer("hidden_size")) : c[2].shape()[is_quantized ? 1 : 2];
  const Exprs state_shape = {directions, x.shape()[1], size};
  const auto operand = [&](size_t input, const Exprs& shape, bool is_state = false) {
    Value value = !c.optional(input) ? full(g, shape, number(x.dtype(), 0))
                  : is_state         ? time_first(c[input])
                                     : widened(g, c[input]);
    require_shape(g, value, shape);
    return value;
  };
  require_rank(c[1], 3);
  const auto projection = [&](size_t input, const Expr& width, int d, const Value& bias) -> Projection {
    if (!is_quantized)
      return {transpose(g, slice_at(g, operand(input, {directions, size * gates, width}), d), {1, 0}), bias};
    require_shape(g, c[input], {directions, width, size * gates});
    const auto own = [&](size_t parameter) { return slice_at(g, reshape(g, c[parameter], {directions, -1}), d); };
    return {slice_at(g, c[input], d), bias, own((2 * input) + 6), own((2 * input) + 7)};
  };
  const Value biases = operand(3, {directions, size * (2 * gates)});
  const Value lengths = c.optional(4);
  if (lengths) require_integer(lengths);
  if (lengths) require_shape(g, lengths, {x.shape()[1]});
  std::vector<std::string> names = usual;
  if (directions == 2) names.insert(names.end(), usual.begin(), usual.end());
  const std::vector<Activation> functions = activations_of(c, names);

  const size_t states = gates == 4 ? 2 : 1;
  std::vector<Values> results(states + 1);
  for (int d = 0; d < directions; ++d) {
    const auto ordered = [&](const Value& steps) {
      return direction != 1 && d == 0 ? steps
             : lengths                ? reverse_sequences(g, steps, lengths, 1, 0)
                                      : flip(g, steps, 0);
    };
    const Values bias = split(g, slice_at(g, biases, d), 0, {size * gates, size * gates});
    const Cell cell{c, size, projection(2, size, d, bias[1]),
                    c.optional(7) ? slice_at(g, operand(7, {directions, size * 3}), d) : Value(),
                    std::span(functions).subspan(d * usual.size())};
    const Value inputs = projection(1, x.shape()[2], d, bias[0])(g, ordered(x));
    Values initial;
    for (size_t i = 0; i < states; ++i) initial.push_back(slice_at(g, operand(5 + i, state_shape, true), d));
    const Values last = g.repeat(x.shape()[0], initial, [&](GraphBuilder& inner, const Expr& t, const Values& state) {
      Values next = step(inner, cell, slice_at(inner, inputs, t), state);
      const auto unless_ended = [&](const Value& value, const Value& otherwise) {
        return inner.compute("unless_ended", value.shape(), [&](Indices i) {
          return select(t < cast(DType::I64, lengths({i[0]})), value(i),
                        otherwise ? otherwise(i) : number(x.dtype(), 0));
        });
      };
      const Value output = lengths ? unless_ended(next[0], {}) : next[0];
      for (size_t i = 0; lengths && i < states; ++i) next[i] = unless_ended(next[i], state[i]);
      return GraphBuilder::Iteration{next, {output}};
    });
    results[0].push_back(expand_dims(g, ordered(last.back()), {1}));
    for (size_t i = 0; i < states; ++i)
      results[i + 1].push_back(expand_dims(g, lengths ? zero_if_no_steps(g, last[i], lengths) : last[i], {0}));
  }
  Values outputs;
  for (const Values& parts : results) {
    const Value whole = concatenate(g, parts, -3);
    outputs.push_back(astype(g, is_batch_first ? move_axis(g, whole, -2, 0) : whole, c[0].dtype()));
  }
  return outputs;
}

/// Each head keeps a matrix, which decays, takes in each key times its value, and is read by each query.
Results import_linear_attention(const Call& c) {
  GraphBuilder& g = c.g;
  c.has("chunk_size");
  c.optional(5);  // The rule decides which of the last inputs count.
  const size_t rule = c.choice("update_rule", {"gated_delta", "delta", "gated", "linear"});
  const auto count = [&](const char* name) { return g.to_index(c.integer(name)); };
  const bool has_value_heads = c.integer("v_num_heads", 0) != 0;
  const Expr heads = count(has_value_heads ? "v_num_heads" : "kv_num_heads");
  const auto by_steps = [&](size_t input, const Expr& own, const Expr& wanted) {
    return move_axis(g, repeat_heads(g, split_heads(g, widened(g, c[input]), own), wanted), 2, 0);
  };
  const Value queries = by_steps(0, count("q_num_heads"), has_value_heads ? heads : count("q_num_heads"));
  const Value keys = by_steps(1, count("kv_num_heads"), heads);
  const Value values = by_steps(2, heads, heads);
  const Value decays = rule % 2 == 0 ? by_steps(4, heads, heads) : Value();
  const Value rates = rule < 2 ? by_steps(5, c[5].rank() == 3 ? c[5].shape()[2] : 1, heads) : Value();
  for (const Value& x : {keys, values, decays, rates}) {
    if (x) require_shape(g, x, joined(part(queries.shape(), 0, 2), part(x.shape(), 2)));
  }
  const Exprs shape = {keys.shape()[1], heads, keys.shape()[3], values.shape()[3]};
  if (c.optional(3)) require_shape(g, c[3], shape);
  const Value first = c.optional(3) ? widened(g, c[3]) : full(g, shape, number(keys.dtype(), 0));
  const Values results =
      g.repeat(queries.shape()[0], {first}, [&](GraphBuilder& inner, const Expr& t, const Values& carried) {
        const auto now = [&](const Value& x) { return slice_at(inner, x, t); };
        Value state = carried[0];
        if (decays)
          state = multiply(inner, state, expand_dims(inner, primitive(inner, "exp", Op::Exp, {now(decays)}), {3}));
        Value value = now(values);
        if (rates)
          value =
              multiply(inner, now(rates), subtract(inner, value, einsum(inner, "bhkv,bhk->bhv", {state, now(keys)})));
        state = add(inner, state, einsum(inner, "bhk,bhv->bhkv", {now(keys), value}));
        GraphBuilder::Iteration next{
            {state}, {einsum(inner, "bhk,bhkv->bhv", {now(queries), repeat_heads(inner, state, queries.shape()[2])})}};
        if (c.wants(2)) next.stacked.push_back(state);
        return next;
      });
  const Expr scale =
      c.real("scale", 0) != 0 ? Expr(c.real("scale", 0)) : 1.0 / apply(Op::Sqrt, {cast(DType::F64, shape[2])});
  const Value read = elementwise(g, "scale", {results[1]},
                                 [&](const Exprs& e) { return cast(c[0].dtype(), e[0] * cast(e[0]->dtype, scale)); });
  const DType kept = (c.optional(3) ? c[3] : c[0]).dtype();
  return Values{join_heads(g, move_axis(g, read, 0, 2)), astype(g, results[0], kept),
                c.wants(2) ? astype(g, move_axis(g, results[2], 0, 1), kept) : Value()};
}

constexpr Importer kImporters[] = {
    {"GRU", [](const Call& c) -> Results { return recurrent(c, 3, {"Sigmoid", "Tanh"}, gru_step); }},
    {"LSTM", [](const Call& c) -> Results { return recurrent(c, 4, {"Sigmoid", "Tanh", "Tanh"}, lstm_step); }},
    {"LinearAttention", import_linear_attention},
    {"RNN", [](const Call& c) -> Results { return recurrent(c, 1, {"Tanh"}, rnn_step); }},
    {"com.microsoft.DynamicQuantizeLSTM",
     [](const Call& c) -> Results { return recurrent(c, 4, {"Sigmoid", "Tanh", "Tanh"}, lstm_step, true); }},
};

}  // namespace

std::span<const Importer> recurrent_importers() { return kImporters; }

}  // namespace treadle::onnx
