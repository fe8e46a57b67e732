// Loops that end on a condition, for a front end that hands over its loops as counted ones.

#include <algorithm>

#include "graph/replay.h"
#include "ops/common.h"
#include "ops/table.h"
#include "support/error.h"

namespace treadle::ops {
namespace {

/// `g` holds one loop, whose carried value at `position` is a scalar bool. This builds it again, so that it ends as
/// soon as its body makes that false, and returns its results.
Values stop_when_false(GraphBuilder& g, size_t position) {
  const Origin origin = g.origin;
  Graph built = g.finish_fragment();
  g = GraphBuilder();
  g.origin = origin;

  const auto loop = std::ranges::find_if(built.nodes, [](const Node& node) { return node.as<Repeat>() != nullptr; });
  if (loop == built.nodes.end()) bug("there is no loop to stop");
  Repeat repeat = *loop->as<Repeat>();
  Graph body = *repeat.body;
  const Value flag = body.outputs.at(position).value;
  repeat.proceeds = variable("proceeds", DType::Bool, Sort::Data);
  body.nodes.push_back({"bind", {flag}, {}, Bind{repeat.proceeds, flag(Exprs())}, origin, {}});
  repeat.body = std::make_shared<const Graph>(std::move(body));
  loop->definition = std::move(repeat);

  Replay replay(g);
  replay.captures = true;
  replay.run(built.nodes);
  Values results;
  for (const Value& output : loop->outputs) results.push_back(replay.value(output));
  return results;
}

}  // namespace

std::span<const TableRow> control_flow_rows() {
  static constexpr TableRow kRows[] = {row<stop_when_false>("stop_when_false")};
  return kRows;
}

}  // namespace treadle::ops
