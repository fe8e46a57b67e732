#include "transform/program.h"

#include <fmt/core.h>

#include <algorithm>

#include "ir/printer.h"
#include "support/text.h"

namespace treadle {
namespace {

std::string print(const Program& program, Printer& printer, int depth) {
  const std::string indent(depth, ' ');
  const auto names = [&](const std::vector<Buffer>& buffers) {
    return join(buffers, [&](const Buffer& b) { return printer.name(b); });
  };
  std::string text;
  for (const Step& step : program.steps) {
    if (const auto* group = std::get_if<Group>(&step)) {
      text += fmt::format("{}group {} {{  # {}\n", indent, group->kernel.name, join(group->sources, quote));
      for (const Buffer& result : group->results) {
        const Buffer& owner = program.owner_of(result);
        text += indent + "  result " + printer.declare(result) + (owner == result ? "" : " in " + printer.name(owner)) +
                "\n";
      }
      if (group->bands) {
        text += indent + "  # With each band of rows, first:\n";
        for (const Stage& stage : group->bands->producer.stages) text += printer.print(nest(stage), depth + 2);
      }
      for (const Stage& stage : group->kernel.stages) text += printer.print(nest(stage), depth + 2);
      text += indent + "}\n";
    } else if (const auto* bind = std::get_if<Bind>(&step)) {
      text += printer.print(let(bind->symbol, bind->value), depth);
    } else if (const auto* require = std::get_if<Require>(&step)) {
      text += indent + "require " + printer.print(require->check[0]) + "\n";
    } else if (const auto* cycle = std::get_if<Cycle>(&step)) {
      text += fmt::format("{}{} = loop {} ", indent, names(cycle->results), printer.print(cycle->iteration));
      text += fmt::format("in range({}) carrying ({}) from ({}) {{\n", printer.print(cycle->limit),
                          names(cycle->body->inputs), names(cycle->initial));
      text += print(*cycle->body, printer, depth + 2);
      text += indent + "} while " + printer.print(cycle->proceeds) + "\n";
    } else {
      const auto& choice = std::get<Choice>(step);
      text += fmt::format("{}{} = if {} {{\n", indent, names(choice.results), printer.print(choice.condition));
      text += print(*choice.arms[0], printer, depth + 2) + indent + "} else {\n";
      text += print(*choice.arms[1], printer, depth + 2) + indent + "}\n";
    }
  }
  return text + indent + "return " + names(program.outputs) + "\n";
}

}  // namespace

void for_each_use(const Step& step, const std::function<void(const Buffer&)>& use) {
  const auto use_all = [&](const Expr& e) {
    for (const Expr& read : loads_in(e)) use(read->buffer);
  };
  if (const auto* group = std::get_if<Group>(&step)) std::ranges::for_each(group->kernel.buffers, use);
  if (const auto* bind = std::get_if<Bind>(&step)) use_all(bind->value);
  if (const auto* cycle = std::get_if<Cycle>(&step)) {
    std::ranges::for_each(cycle->initial, use);
    for (const Step& inner : cycle->body->steps) for_each_use(inner, use);
  }
  if (const auto* choice = std::get_if<Choice>(&step)) {
    for (const auto& arm : choice->arms) {
      for (const Step& inner : arm->steps) for_each_use(inner, use);
    }
  }
}

std::string str(const Program& program) {
  Printer printer;
  return print(program, printer, 0);
}

}  // namespace treadle
