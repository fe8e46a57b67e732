#include <nanobind/stl/variant.h>

#include <algorithm>

#include "compiler.h"
#include "driver/compile.h"
#include "graph/replay.h"
#include "onnx/nodes.h"
#include "support/error.h"

namespace treadle::python {
namespace {

using namespace nb::literals;
using namespace onnx;

nb::dict attributes_to_python(const NodeProto& node) {
  nb::dict all;
  for (const auto& [name, a] : node.attributes) {
    if (a.graph || a.sparse_tensor || a.type)
      fail("the attribute \"{}\" is of a kind that a Python importer cannot take", name);
    const Tensor tensor = a.tensor ? copy_to_tensor(TensorView::of(to_tensor(*a.tensor))) : Tensor();
    all[to_python(name)] = a.integer  ? nb::cast(*a.integer)
                           : a.real   ? nb::cast(*a.real)
                           : a.text   ? nb::object(to_python(*a.text))
                           : a.tensor ? nb::object(nb::make_tuple(to_python(tensor), to_python(str(tensor.dtype))))
                           : !a.reals.empty() ? nb::cast(a.reals)
                           : !a.texts.empty() ? nb::cast(a.texts)
                                              : nb::cast(a.integers);
  }
  return all;
}

/// `function` takes the inputs (null where one is left out), the attributes, the count of outputs and the node's name.
/// It gives fragments and their results.
CustomImporter custom_importer(nb::handle function) {
  return [function](GraphBuilder& g, const NodeProto& node, const Values& inputs) {
    const nb::gil_scoped_acquire locked;
    const nb::object made = function(nb::cast(inputs, nb::rv_policy::copy), attributes_to_python(node),
                                     node.outputs.size(), to_python(label_of(node)));
    Replay replay(g);
    replay.captures = true;
    for (Graph fragment : nb::cast<std::vector<Graph>>(made[0])) {
      for (Node& own : fragment.nodes) own.origin = g.origin;
      replay.run(fragment.nodes);
    }
    Values results;
    for (const Value& value : nb::cast<Values>(made[1])) results.push_back(replay.value(value));
    return results;
  };
}

void create_import(ImportOptions* self, const Pins& pins, const std::vector<std::string>& fed, const nb::dict& values,
                   bool ignores_names, const nb::dict& custom) {
  ImportOptions options{.pins = pins, .fed_defaults = fed, .ignores_names = ignores_names};
  for (const auto& [name, array] : values)
    options.values[nb::cast<std::string>(name)] = copy_to_tensor(borrow(array, false).view);
  for (const auto& [name, function] : custom) options.custom[nb::cast<std::string>(name)] = custom_importer(function);
  new (self) ImportOptions(std::move(options));
}

/// For each: its name, its dtype or None, its dimensions or None, and whether it is a sequence, and an optional.
nb::list describe(const std::vector<ValueProto>& values) {
  nb::list list;
  for (const ValueProto& value : values) {
    nb::list shape;
    for (const DimensionProto& d : value.shape.value_or(std::vector<DimensionProto>()))
      shape.append(d.size >= 0      ? nb::object(nb::int_(d.size))
                   : d.name.empty() ? nb::none()
                                    : nb::object(to_python(d.name)));
    list.append(nb::make_tuple(to_python(value.name),
                               value.type == 0 ? nb::none() : nb::object(to_python(str(dtype_of(value.type)))),
                               value.shape ? nb::object(shape) : nb::none(), value.is_sequence, value.is_optional));
  }
  return list;
}

/// Those of its subgraphs too.
void list_initializers(const GraphProto& graph, nb::list& names) {
  for (const TensorProto& tensor : graph.initializers) names.append(to_python(tensor.name));
  for (const SparseTensorProto& tensor : graph.sparse_initializers) names.append(to_python(tensor.values.name));
  for (const NodeProto& node : graph.nodes) {
    for (const auto& [name, attribute] : node.attributes) {
      if (attribute.graph) list_initializers(*attribute.graph, names);
    }
  }
}

nb::dict declarations(const OnnxSource& source) {
  const ModelProto model = read(source);
  nb::list initializers;
  for (const TensorProto& tensor : model.graph.initializers) initializers.append(to_python(tensor.name));
  nb::list all_initializers;
  list_initializers(model.graph, all_initializers);
  nb::list denotations;
  for (const ValueProto& input : model.graph.inputs) {
    for (size_t axis = 0; const DimensionProto& d : input.shape.value_or(std::vector<DimensionProto>())) {
      if (!d.denotation.empty())
        denotations.append(nb::make_tuple(to_python(input.name), axis, to_python(d.denotation)));
      ++axis;
    }
  }
  nb::dict metadata;
  for (const auto& [key, value] : model.metadata) metadata[to_python(key)] = to_python(value);
  nb::dict all;
  all["inputs"] = describe(model.graph.inputs);
  all["outputs"] = describe(model.graph.outputs);
  all["initializers"] = initializers;
  all["all_initializers"] = all_initializers;
  all["denotations"] = denotations;
  all["custom_metadata_map"] = metadata;
  all["producer_name"] = to_python(model.producer);
  all["graph_name"] = to_python(model.graph.name);
  all["domain"] = to_python(model.domain);
  all["description"] = to_python(model.description);
  all["version"] = model.version;
  return all;
}

using Names = std::vector<std::string>;

/// The inputs whose values, and those whose shapes, an import that fails would have needed.
std::pair<Names, Names> find_needs(const OnnxSource& source, ImportOptions options) {
  Needs needs;
  options.needs = &needs;
  try {
    import_model(read(source), options);
    return {};
  } catch (const Error&) {
    return {{needs.values.begin(), needs.values.end()}, {needs.shapes.begin(), needs.shapes.end()}};
  }
}

}  // namespace

void bind_onnx(nb::module_& m) {
  nb::class_<ImportOptions>(m, "Import")
      .def("__init__", create_import, nb::keep_alive<1, 6>())
      .def_rw("allows_degenerate_sizes", &ImportOptions::allows_degenerate_sizes);
  nb::class_<OnnxSource>(m, "OnnxSource")
      .def_static("from_path", [](const nb::bytes& path) { return OnnxSource{.path = as_string(path)}; })
      .def_static("from_bytes",
                  [](const nb::bytes& data) { return OnnxSource{.bytes = Bytes::copy({data.c_str(), data.size()})}; })
      .def("import_graph", import_onnx, Unlocked())
      .def(
          "compile",
          [](const OnnxSource& source, const ImportOptions& import, const CompileOptions& options) {
            return with_progress(options, [&](const CompileOptions& shown) { return compile(source, import, shown); });
          },
          Unlocked())
      .def("needs", find_needs, Unlocked())
      .def("declarations", declarations)
      .def("uses", [](const OnnxSource& source, const Names& ops) {
        const auto used = ops_in(read(source));
        return std::ranges::any_of(ops, [&](const std::string& op) { return used.contains(op); });
      });
  m.def("supported_ops", supported_ops);
}

}  // namespace treadle::python
