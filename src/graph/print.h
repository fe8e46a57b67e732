#pragma once

#include <fmt/core.h>

#include <functional>
#include <optional>

#include "graph/control_flow.h"
#include "ir/printer.h"
#include "support/text.h"

namespace treadle {

/// How the parts of a branch or a loop are printed, which differs between a graph and a plan.
template <class Body>
struct ControlFlowText {
  std::function<std::string()> results;
  std::function<std::string(const Value&)> operand;
  std::function<std::string(const Body&)> carried;  ///< The declarations of a body's inputs.
  std::function<std::string(const Body&)> body;
};

/// The text of a definition, or nothing if it is work.
template <class Body, class... Work>
std::optional<std::string> print_control_flow(const WorkOrControl<Body, Work...>& definition, Printer& printer,
                                              const ControlFlowText<Body>& print) {
  // The printer names things as it meets them, so each piece is a statement of its own.
  if (const auto* require = std::get_if<Require>(&definition)) return "require " + printer.print(require->check[0]);
  if (const auto* bind = std::get_if<Bind>(&definition)) {
    const std::string symbol = printer.print(bind->symbol);
    return fmt::format("symbol {} = {}", symbol, printer.print(bind->value));
  }
  if (const auto* branch = std::get_if<BranchOf<Body>>(&definition)) {
    std::string text = print.results();
    text += " = if " + printer.print(branch->condition) + " ";
    text += print.body(*branch->arms[0]);
    return text + " else " + print.body(*branch->arms[1]);
  }
  if (const auto* repeat = std::get_if<RepeatOf<Body>>(&definition)) {
    std::string text = print.results();
    text += " = loop " + printer.print(repeat->iteration);
    text += " in range(" + printer.print(repeat->limit) + ") carrying (";
    text += print.carried(*repeat->body) + ") from (";
    text += join(repeat->initial, print.operand) + ") ";
    text += print.body(*repeat->body);
    return is_int(repeat->proceeds, 1) ? text : text + " while " + printer.print(repeat->proceeds);
  }
  return std::nullopt;
}

}  // namespace treadle
