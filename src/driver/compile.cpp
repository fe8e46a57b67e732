#include "driver/compile.h"

#include <algorithm>

#include "codegen/gpu/gpu.h"
#include "codegen/llvm/codegen.h"
#include "driver/cache.h"
#include "driver/evaluator.h"
#include "driver/gpu_code.h"
#include "driver/host.h"
#include "driver/pipeline.h"
#include "driver/sources.h"
#include "driver/users_loops.h"
#include "graph/picture.h"
#include "ir/printer.h"
#include "ir/readable.h"
#include "lower/lower.h"
#include "passes/hooks.h"
#include "runtime/machine.h"
#include "support/error.h"
#include "support/file.h"
#include "support/hash.h"
#include "support/text.h"
#include "target/fleet.h"

namespace treadle {

namespace {

/// Leaves in the module what the host does for each of its GPU kernels.
std::vector<Launch> take_launches(Module& module, const Target& target) {
  std::vector<Launch> launches;
  for (const size_t i : module.on_gpu) {
    Kernel& kernel = module.kernels[i];
    kernel = at_place("kernel " + quote(kernel.name), [&] { return outline_launches(kernel, target, launches); });
  }
  return launches;
}

std::vector<Dimension> dimensions_of(const Exprs& shape, Printer& printer) {
  std::vector<Dimension> dimensions;
  for (const Expr& size : shape) {
    const bool is_input_symbol = size->op == Op::Var && printer.print(size) == Printer().print(size);
    dimensions.push_back(as_int(size) ? Dimension{*as_int(size), ""}
                                      : Dimension{-1, is_input_symbol ? size->text : printer.print(size)});
  }
  return dimensions;
}

Signature signature_of(const Graph& graph, const Target& target, const Module& module) {
  Signature signature{target.name, {}, {}, module.call_sites, graph.metadata, graph.defaulted_inputs};
  for (const auto& callee : module.callees) {
    const bool is_native = callee->kind == Callee::Kind::Native;
    using Kind = External::Kind;
    signature.externals.push_back({is_native        ? Kind::Native
                                   : callee->object ? Kind::Anonymous
                                                    : Kind::Registered,
                                   callee->name, callee->library});
  }
  signature.cpu_features.assign(module.cpu_features.begin(), module.cpu_features.end());
  Printer printer;
  for (const Value& input : graph.inputs)
    signature.inputs.push_back({input.name(), input.dtype(), dimensions_of(graph.pinned(input.shape()), printer),
                                dimensions_of(graph.pinned(input.sparse_shape), printer)});
  for (const auto& [name, value] : graph.outputs) {
    signature.outputs.push_back({name, value.dtype(), dimensions_of(graph.facts.simplify(value.shape()), printer)});
  }
  return signature;
}

/// `options` has one target.
Build build_for(const Interface& interface, const CompileOptions& options, Module& module) {
  const Target target = resolve_target(options.target);
  const Plan plan = complete(fused_plan(interface, options), target, options);
  module = write_module(interface.graph, plan, target, options.watcher);
  Signature signature = signature_of(interface.graph, target, module);
  describe_state(signature, interface, plan);
  signature.remarks = plan.remarks;
  if (!options.watcher)  // Nobody reads the remarks of a tuning trial.
    std::ranges::copy(remarks_on_loops(plan, interface.graph, target), std::back_inserter(signature.remarks));
  add_gpu_code(signature, take_launches(module, target), target, options);
  const std::string code = build_library(module.kernels, target, options.progress);
  report(options, "packing weights");
  const Bytes weights = Bytes::zeros(plan.weights.size());
  plan.weights.fill(weights.data(), evaluate_jobs);
  return create_build(signature, code, weights, plan.weights.piece_starts());
}

template <class Work>
auto at_source(const OnnxSource& source, Work work) {
  return source.path ? at_place(*source.path, work) : work();
}

/// Everything that the compiled model depends on.
std::string cache_key(const onnx::ModelProto& model, const onnx::ImportOptions& import, const CompileOptions& options) {
  std::string key = digest(model.bytes.view());
  release_file_pages(model.bytes);
  for (const auto& [location, bytes] : model.external_files) {
    key += fmt::format(" file {} {}", quote(location), digest(bytes.view()));
    release_file_pages(bytes);
  }
  for (const auto& [name, size] : import.pins.dims) key += fmt::format(" dim {} {}", quote(name), size);
  for (const auto& [name, shape] : import.pins.shapes) key += fmt::format(" shape {} {}", quote(name), str(shape));
  for (const auto& [name, tensor] : import.values)
    key += fmt::format(" value {} {} {} {}", quote(name), str(tensor.dtype), str(tensor.shape),
                       digest(tensor.bytes.view()));
  if (import.allows_degenerate_sizes) key += " degenerate";
  if (import.ignores_names) key += " unnamed";
  return cache_key(options, key + " fed " + join(import.fed_defaults, quote));
}

void own_constants(Graph& graph, std::unordered_map<Buffer, std::shared_ptr<const Tensor>>& copies) {
  const auto own = [&](Value& value) {
    if (!value.constant) return;
    auto& copy = copies[value.buffer];
    if (!copy) copy = std::make_shared<const Tensor>(copy_to_tensor(TensorView::of(*value.constant)));
    value.constant = copy;
  };
  for (Output& output : graph.outputs) own(output.value);
  for (Node& node : graph.nodes) {
    std::ranges::for_each(node.inputs, own);
    if (auto* repeat = std::get_if<Repeat>(&node.definition)) std::ranges::for_each(repeat->initial, own);
    node.definition.rewrite_bodies([&](Graph inner) {
      own_constants(inner, copies);
      return inner;
    });
  }
}

/// Drops the checks among the nodes of a graph or the steps of a program, and counts them.
template <class Body, class Items>
Body without_requires(Body body, Items Body::* items, size_t& count) {
  count += std::erase_if(body.*items, [](const auto& item) { return item.template as<Require>(); });
  for (auto& item : body.*items)
    item.definition.rewrite_bodies([&](const Body& inner) { return without_requires(inner, items, count); });
  return body;
}

template <class Body, class Items>
std::string text_of(const Body& body, Items Body::* items, bool with_checks) {
  size_t hidden = 0;
  const std::string text = str(with_checks ? body : without_requires(body, items, hidden));
  return hidden > 0 ? text + "# Run-time checks are hidden.\n" : text;
}

}  // namespace

onnx::ModelProto read(const OnnxSource& source) {
  if (!source.path) return onnx::read_model(source.bytes, std::nullopt);
  const Bytes bytes = map_file(*source.path);
  return at_source(source, [&] { return onnx::read_model(bytes, source.path); });
}

void set_precision(CompileOptions& options, std::string_view precision, std::string_view weights) {
  // In the order of `Precision`.
  constexpr std::string_view kPrecisions[] = {"float32", "bfloat16", "int16", "int8"};
  const auto* found = std::ranges::find(kPrecisions, precision);
  if (found == std::end(kPrecisions))
    fail("precision must be one of {}, not {}", join(kPrecisions, quote), quote(precision));
  if (!weights.empty() && weights != "int8" && weights != "int4")
    fail(R"(weights must be "int8" or "int4" if it is given, not {})", quote(weights));
  options.precision = static_cast<Precision>(found - kPrecisions);
  options.weight_bits = weights.empty() ? 0 : weights == "int8" ? 8 : 4;
}

std::string cache_key(const CompileOptions& options, std::string source) {
  std::string key = std::move(source);
  for (const std::string& name : fleet_of(options.target)) {
    const Target target = resolve_target(name);
    key += " " + compiler_identity(target);
    if (target.device == DeviceKind::Cuda) key += " nvrtc " + load_nvrtc(options).version();
  }
  key += fmt::format(" {} {}", static_cast<int>(options.precision), options.weight_bits);
  for (const auto& [kernel, record] : options.winners.value_or(std::map<std::string, Record>()))
    key += fmt::format(" tuned {} {}", kernel, record.code);
  if (options.padding) key += " padding " + quote(*options.padding);
  for (const StatePair& pair : options.state)
    key += fmt::format(" state {} {} {}", quote(pair.input), quote(pair.output), digest(pair.initial));
  if (options.finds_state) key += " state";
  if (is_checking_mode()) key += " poison";
  return digest(key);
}

Compiled compile(const Graph& source, const CompileOptions& options) {
  const std::vector<std::string> targets = fleet_of(options.target);
  const Interface interface = interface_of(source, options);
  std::vector<Build> builds;
  std::vector<Module> modules;
  CompileOptions for_one = options;
  for (const std::string& target : targets) {
    for_one.target = target;
    builds.push_back(build_for(interface, for_one, modules.emplace_back()));
  }
  Image image = image_of(std::move(builds));
  const Module& chosen = modules[image.chosen];
  return {std::move(image), chosen.callees, chosen.choices};
}

Image compile(const OnnxSource& source, const onnx::ImportOptions& import, const CompileOptions& options) {
  fleet_of(options.target);
  report(options, "reading");
  const onnx::ModelProto model = read(source);
  const Sources sources = sources_of(source, model);
  const Cache cache = Cache::from_environment();
  const std::string key = cache.is_enabled() ? cache_key(model, import, options) : "";
  std::optional<Image> image = cache.find(key);
  if (!image) {
    image = at_source(source, [&] { return compile(onnx::import_model(model, import), options).image; });
    // The files are mapped, so after a write the model may be a mix of two, and the key that of neither.
    sources.require_unchanged();
    cache.store(key, *image);
  }
  image->sources = sources;
  return std::move(*image);
}

Graph import_onnx(const OnnxSource& source, const onnx::ImportOptions& import) {
  const onnx::ModelProto model = read(source);
  Graph graph = at_source(source, [&] { return onnx::import_model(model, import); });
  std::unordered_map<Buffer, std::shared_ptr<const Tensor>> copies;
  own_constants(graph, copies);
  return graph;
}

std::vector<std::string> explain(const Graph& graph, const CompileOptions& options) {
  return fused_plan(interface_of(graph, options), options).remarks;
}

std::vector<Kernel> lower_to_loops(const Graph& source, const CompileOptions& options) {
  const Target target = find_target(options.target);
  const Interface interface = interface_of(source, options);
  return write_module(interface.graph, complete(fused_plan(interface, options), target, options), target,
                      options.watcher)
      .kernels;
}

std::string show(const Graph& source, const CompileOptions& options, std::string_view stage, bool with_checks) {
  if (std::ranges::count(kStages, stage) == 0) fail("unknown stage {}; the stages are {}", quote(stage), join(kStages));
  const Target target = find_target(options.target);
  if (stage == "graph") return text_of(with_hooks(source, options.hooks), &Graph::nodes, with_checks);
  if (stage == "loops")
    return join(
        lower_to_loops(source, options), [&](const Kernel& kernel) { return readable(kernel, with_checks); }, "\n");
  const Interface interface = interface_of(source, options);
  Plan plan = fused_plan(interface, options);
  if (stage == "fused") return text_of(plan.program, &Program::steps, with_checks);
  if (stage == "gpu" && !target.has_gpu()) fail("the stage gpu needs the target cuda or opencl");
  Module module = write_module(interface.graph, complete(std::move(plan), target, options), target, options.watcher);
  const std::vector<Launch> launches = take_launches(module, target);
  if (stage == "gpu") return generate_source(launches, target.device);
  return join(
      module.kernels,
      [&](const Kernel& kernel) {
        return generate_code(lower(kernel, target), target, stage == "llvm" ? CodeFormat::Llvm : CodeFormat::Assembly);
      },
      "\n");
}

std::string draw(const Graph& graph, const CompileOptions& options, std::string_view stage) {
  if (stage == "graph") return picture_of(graph);
  return picture_of(fused_plan(interface_of(graph, options), options).program);
}

}  // namespace treadle
