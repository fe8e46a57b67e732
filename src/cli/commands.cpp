// compile, run, check and show.

#include <filesystem>
#include <set>

#include "cli/loading.h"
#include "cli/npy.h"
#include "driver/sources.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::cli {
namespace {

namespace fs = std::filesystem;

/// The name as a file's, which is short enough and stays inside its folder.
std::string stem_for(std::string name) {
  size_t length = std::min<size_t>(name.size(), 200);
  const auto continues_character = [](char byte) { return (byte & 0xC0) == 0x80; };
  while (length > 0 && continues_character(name[length])) --length;
  name.resize(length);
  for (char& c : name) {
    if (c == '/' || static_cast<unsigned char>(c) < ' ') c = '_';
  }
  return name.empty() || name[0] == '.' ? "_" + name : name;
}

/// A path of its own for each output. A file that has the exact name of an output holds that output.
std::vector<std::string> paths_for(const std::vector<TensorInfo>& outputs, const fs::path& folder) {
  std::set<std::string> exact;
  for (const TensorInfo& output : outputs) exact.insert(output.name);
  std::set<std::string> taken;
  std::vector<std::string> paths;
  for (const TensorInfo& output : outputs) {
    const auto claims = [&](const std::string& stem) {
      return (stem == output.name || !exact.contains(stem)) && taken.insert(stem).second;
    };
    paths.push_back(folder / (unique_name(stem_for(output.name), claims) + ".npy"));
  }
  return paths;
}

std::string first_elements(const Tensor& tensor) {
  constexpr int64_t kShown = 8;
  std::vector<std::string> elements;
  for (int64_t i = 0; i < std::min(tensor.count(), kShown); ++i) {
    Expr element(tensor.dtype, tensor.get(i));
    if (is_tiny(tensor.dtype)) element = cast(DType::F32, element);
    const Scalar value = element->value;
    if (is_float(element->dtype)) {
      elements.push_back(fmt::format("{:.6g}", value.f));
    } else {
      elements.push_back(is_signed(tensor.dtype) ? std::to_string(value.i)
                                                 : std::to_string(static_cast<uint64_t>(value.i)));
    }
  }
  return "[" + join(elements) + (tensor.count() > kShown ? ", ...]" : "]");
}

}  // namespace

void compile_command(const Arguments& arguments) {
  const std::string path = output_path(arguments, ".tdl");
  const Image image = compile_model(arguments);
  sources_of(arguments, image.sources).require_different_from(path);
  const int64_t size = save_image(image, path);
  fmt::print(stderr, "wrote {} ({:.1f} MB, for {})\n", path, static_cast<double>(size) / 1e6,
             image.builds.size() > 1 ? join(targets_of(image)) : target_of(image.signature));
}

void run_command(const Arguments& arguments) {
  const Model model(open_model(arguments, false), {arguments.threads, arguments.memory_limit});
  const Signature& signature = model.signature();
  const std::vector<std::optional<Tensor>> inputs = read_inputs(arguments, signature);
  std::vector<TensorView> views;
  for (const std::optional<Tensor>& input : inputs) {
    const TensorInfo& info = signature.inputs[views.size()];
    if (!input)
      fail("input {} is missing; give it with --input NAME=FILE.npy, as {} {}", quote(info.name), str(info.dtype),
           str(info.shape));
    views.push_back(TensorView::of(*input));
  }
  const std::vector<std::string> paths = paths_for(signature.outputs, arguments.output);
  if (!arguments.output.empty()) {
    const Sources sources = sources_of(arguments, model.image().sources, signature.inputs);
    for (const std::string& path : paths) {
      sources.require_different_from(path);
      require_replaceable(path, "a NumPy array", ".npy");
    }
  }
  const std::vector<Tensor> results = model.run(views, {.timeout = arguments.timeout});

  if (std::error_code error; !arguments.output.empty() && !fs::create_directories(arguments.output, error) && error) {
    fail("{}: cannot create the folder: {}", arguments.output, error.message());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (!arguments.output.empty()) write_npy(paths[i], results[i]);
    fmt::print("{}: {} {} {}\n", signature.outputs[i].name, str(results[i].dtype), str(results[i].shape),
               arguments.output.empty() ? first_elements(results[i]) : "-> " + paths[i]);
  }
}

void check_command(const Arguments& arguments) {
  const onnx::ModelProto model = read({.path = arguments.model});
  onnx::Needs needs;
  try {
    at_place(arguments.model, [&] { onnx::import_model(model, {.pins = parse_pins(arguments), .needs = &needs}); });
  } catch (const Error& error) {
    if (needs.values.empty() && needs.shapes.empty()) throw;
    fail("{}\nThe model depends on the {} of {}. From Python it is compiled for each one that it gets{}.", error.what(),
         needs.values.empty() ? "shape" : "value", join(needs.values.empty() ? needs.shapes : needs.values, quote),
         needs.values.empty() ? "; here, use --shape" : "");
  }
  fmt::print("{}: supported (opset {}, {} nodes, {} kinds of op)\n", arguments.model, model.opset,
             model.graph.nodes.size(), onnx::ops_in(model).size());
}

void show_command(const Arguments& arguments) {
  const Graph graph = import_onnx({.path = arguments.model}, {parse_pins(arguments), {}});
  const CompileOptions options = parse_options(arguments);
  if (!arguments.picture.empty()) {
    const OnnxSource source{.path = arguments.model};
    const std::string picture = at_place(arguments.model, [&] { return draw(graph, options, arguments.stage); });
    return write_report(arguments.picture, picture, sources_of(arguments, treadle::sources_of(source, read(source))),
                        "an SVG picture", ".svg");
  }
  at_place(arguments.model, [&] {
    fmt::print("{}", show(graph, options, arguments.stage, arguments.checks));
    if (arguments.stage != "graph" && arguments.stage != "fused") return;
    for (const std::string& remark : explain(graph, options)) fmt::print("# {}\n", remark);
  });
}

}  // namespace treadle::cli
