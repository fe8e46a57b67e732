#include "plan/generic.h"

#include <algorithm>
#include <map>

#include "ir/printer.h"
#include "kernels/cpu/cpu.h"
#include "support/limits.h"

namespace treadle {
namespace {

/// The simplifier needs sizes to be older than the loops over them. So these are made when the compiler is loaded.
const Exprs kSizeParameters = [] {  // NOLINT(bugprone-throwing-static-initialization)
  Exprs sizes(12);
  for (Expr& size : sizes) size = variable("size", DType::I64, Sort::Size);
  return sizes;
}();

/// A size such as (height + 1) / 2. One with a small bound stays as it is, since code can make use of that.
bool is_derived_size(const Expr& atom) {
  const Interval range = Facts().range(atom);
  return !atom->args.empty() && !atom->may_wrap && !atom->has_check && !atom->has_call && range.low >= 0 &&
         range.high > (1 << 20) && range.high <= kMaxSize;
}

/// The largest come first, since they may hold the others.
Exprs derived_sizes(const std::vector<StagedKernel>& layers) {
  Exprs sizes;
  for (const StagedKernel& layer : layers) {
    for (const Buffer& buffer : layer.buffers) {
      for (const Expr& dimension : buffer->shape) {
        const Polynomial sum(dimension);
        for (const Term& term : sum.terms()) {
          std::ranges::copy_if(term.atoms, std::back_inserter(sizes), [&](const Expr& atom) {
            return std::ranges::none_of(sizes, [&](const Expr& known) { return same(known, atom); }) &&
                   is_derived_size(atom);
          });
        }
      }
    }
  }
  std::ranges::stable_sort(sizes, std::greater(), [](const Expr& size) { return size->size; });
  sizes.resize(std::min(sizes.size(), kSizeParameters.size()));
  return sizes;
}

void take_out_sizes(std::vector<StagedKernel>& layers, Arguments& arguments) {
  const Exprs sizes = derived_sizes(layers);
  if (sizes.empty()) return;
  std::vector<ExprRewriter> replacements;
  for (size_t i = 0; i < sizes.size(); ++i) {
    replacements.emplace_back([&, i](const Expr& e) { return same(e, sizes[i]) ? kSizeParameters[i] : e; });
    arguments.scalars.set(kSizeParameters[i], sizes[i]);
  }
  const auto replaced = [&](Exprs exprs) {
    for (const ExprRewriter& replace : replacements) {
      for (Expr& e : exprs) e = rewrite(e, replace);
    }
    return exprs;
  };
  std::unordered_map<Buffer, Buffer> parameters;
  const auto make_parameter = [&](Buffer& buffer) {
    if (as_ints(buffer->shape) && as_ints(buffer->strides)) return;
    Buffer& parameter = parameters[buffer];
    if (!parameter)
      parameter = make_strided_buffer(buffer->name, buffer->dtype, replaced(buffer->shape), replaced(buffer->strides));
    arguments.buffers[parameter] = buffer;
    buffer = parameter;
  };
  for (StagedKernel& layer : layers) {
    std::ranges::for_each(layer.buffers, make_parameter);
    std::ranges::for_each(layer.temporaries, make_parameter);
    for (Stage& stage : layer.stages) {
      for (const ExprRewriter& replace : replacements) stage = rewrite_exprs(stage, replace);
      stage = rewrite_accesses(stage, [&](const Access& a) {
        return parameters.contains(a.buffer) ? Access{parameters.at(a.buffer), a.indices} : a;
      });
    }
  }
}

/// Only from an elementwise last stage, where no generator looks for them.
void take_out_numbers(StagedKernel& layer, Arguments& arguments) {
  if (layer.stages.empty() || layer.stages.back().init || layer.stages.back().routine) return;
  Stmt& body = layer.stages.back().body;
  body = rewrite_exprs(body, [&](const Expr& e) {
    if (e->op != Op::Const || e->dtype != DType::F32) return e;
    Expr parameter = variable("number", e->dtype, Sort::Data);
    arguments.scalars.set(parameter, e);
    return parameter;
  });
}

/// Where a slice starts, as the heads of attention do in the result of a merged projection.
void take_out_offsets(Stage& stage, Arguments& arguments) {
  stage = rewrite_exprs(stage, [&, starts = std::map<int64_t, Expr>()](const Expr& e) mutable {
    if (e->op != Op::Load || e->args.empty()) return e;
    Exprs indices = e->args;
    const int64_t start = Polynomial(indices.back()).constant_term();
    if (start <= 0) return e;
    Expr& parameter = starts[start];
    if (!parameter) arguments.scalars.set(parameter = variable("start", DType::I64, Sort::Size), start);
    indices.back() = (Polynomial(indices.back()) - start).expr() + parameter;
    return load(e->buffer, indices);
  });
}

}  // namespace

GenericWork::GenericWork(const KernelStep& kernel, const ConstantOf& constant_of) : layers_(kernel.layers()) {
  take_out_sizes(layers_, own_);
  Stmts code;
  std::vector<Buffer> buffers;
  bool is_unique = false;
  for (StagedKernel& layer : layers_) {
    take_out_numbers(layer, own_);
    if (layer.stages.size() == 1 && layer.stages[0].as<routines::Attention>()) take_out_offsets(layer.stages[0], own_);
    for (const Buffer& temporary : layer.temporaries) code.push_back(alloc(temporary));
    for (const Stage& stage : layer.stages) code.insert(code.end(), {nest(stage), code_of(stage.routine)});
    std::ranges::copy(layer.buffers, std::back_inserter(buffers));
    is_unique |= code_depends_on_values(layer, constant_of);
  }
  signature_ = make_kernel("", buffers, block(code));
  if (is_unique || has_effects(signature_.body)) return;
  key_ = fingerprint(signature_);
  for (const StagedKernel& layer : layers_) key_ += std::to_string(static_cast<int>(layer.precision));
  for (const Buffer& buffer : buffers) key_ += constant_of(buffer) ? 'c' : 'v';
}

std::vector<StagedKernel> GenericWork::layers_for(std::span<const GenericWork* const> alike) const {
  Substitution agreed;
  for (size_t i = 0; i < signature_.scalars.size(); ++i) {
    const auto value_in = [&](const GenericWork* work) { return work->own_.scalars(work->signature_.scalars[i]); };
    const Expr value = value_in(this);
    if (value->op == Op::Const &&
        std::ranges::all_of(alike, [&](const GenericWork* other) { return same(value_in(other), value); }))
      agreed.set(signature_.scalars[i], value);
  }
  std::vector<StagedKernel> layers = layers_;
  for (StagedKernel& layer : layers) {
    if (!layer.stages.empty()) layer.stages.back() = agreed(layer.stages.back());
  }
  return layers;
}

Arguments GenericWork::arguments_for(const GenericWork& model, const Implementation& code) const {
  Arguments arguments{{model.signature_.scalars, own_.scalars(signature_.scalars)}, {}};
  for (size_t i = 0; i < signature_.buffers.size(); ++i)
    arguments.buffers[model.signature_.buffers[i]] = own_(signature_.buffers[i]);
  for (const Preparation& preparation : code.preparations) {
    const Buffer& result = preparation.result;
    arguments.buffers[result] = make_strided_buffer(result->name, result->dtype, result->shape, result->strides);
  }
  return arguments;
}

}  // namespace treadle
