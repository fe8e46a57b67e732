#include "graph/print.h"

#include <fmt/core.h>

#include <unordered_set>

#include "graph/graph.h"
#include "ir/printer.h"
#include "support/text.h"

namespace treadle {
namespace {

class GraphPrinter {
 public:
  std::string print(const Graph& graph) { return "graph(" + declare(graph.inputs) + ") " + body(graph, ""); }

 private:
  std::string declare(const Values& values) {
    return join(values, [&](const Value& value) { return printer_.declare(value.buffer); });
  }

  /// A scalar constant stands as its value. Any other is declared before its first use.
  std::string use(const Value& value, const std::string& indent, std::string& lines) {
    if (value.constant && value.rank() == 0) return printer_.print(Expr(value.dtype(), value.constant->get(0)));
    if (value.constant && declared_.insert(value.buffer).second)
      lines += indent + "constant " + declare({value}) + "\n";
    return printer_.name(value.buffer);
  }

  std::string line(const Node& node, const std::string& indent, std::string& lines) {
    const auto operand = [&](const Value& value) { return use(value, indent, lines); };
    const std::string inputs = join(node.inputs, operand);
    const ControlFlowText<Graph> parts{.results = [&] { return declare(node.outputs); },
                                       .operand = operand,
                                       .carried = [&](const Graph& inner) { return declare(inner.inputs); },
                                       .body = [&](const Graph& inner) { return body(inner, indent); }};
    if (const auto control = print_control_flow(node.definition, printer_, parts)) return *control;

    std::string text = declare(node.outputs) + " = ";
    const auto& elements = node.outputs[0].elements;
    text += fmt::format("{}({})", node.op.name(), node.inputs.empty() && elements ? printer_.print(*elements) : inputs);
    return node.attributes.empty() ? text : text + " " + str(node.attributes);
  }

  std::string body(const Graph& graph, const std::string& outer) {
    const std::string indent = outer + "  ";
    std::string lines = "{\n";
    for (const Node& node : graph.nodes) {
      const std::string text = line(node, indent, lines);
      lines += indent + text + "\n";
    }
    const std::string results = join(graph.outputs, [&](const Output& output) {
      const std::string value = use(output.value, indent, lines);
      return output.name.empty() || output.name == output.value.name() ? value : value + " as " + quote(output.name);
    });
    return lines + indent + "return " + results + "\n" + outer + "}";
  }

  Printer printer_;
  std::unordered_set<Buffer> declared_;
};

}  // namespace

std::string str(const Graph& graph) { return GraphPrinter().print(graph) + "\n"; }

}  // namespace treadle
