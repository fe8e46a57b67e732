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
    const std::string inputs = join(node.inputs, [&](const Value& value) { return use(value, indent, lines); });
    if (const auto* require = node.as<Require>()) return "require " + printer_.print(require->check[0]);
    if (const auto* bind = node.as<Bind>()) {
      const std::string symbol = printer_.print(bind->symbol);
      return fmt::format("symbol {} = {}", symbol, printer_.print(bind->value));
    }
    std::string text = declare(node.outputs) + " = ";
    if (const auto* branch = node.as<Branch>()) {
      text += "if " + printer_.print(branch->condition) + " ";
      text += body(*branch->arms[0], indent);
      return text + " else " + body(*branch->arms[1], indent);
    }
    if (const auto* repeat = node.as<Repeat>()) {
      text += "loop " + printer_.print(repeat->iteration);
      text += " in range(" + printer_.print(repeat->limit) + ") carrying (";
      text += declare(repeat->body->inputs) + ") from (";
      text += join(repeat->initial, [&](const Value& value) { return use(value, indent, lines); }) + ") ";
      text += body(*repeat->body, indent);
      return is_int(repeat->proceeds, 1) ? text : text + " while " + printer_.print(repeat->proceeds);
    }
    const auto& elements = node.outputs[0].elements;
    text += fmt::format("{}({})", node.op, node.inputs.empty() && elements ? printer_.print(*elements) : inputs);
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
