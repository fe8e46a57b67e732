#include "lower/loop_report.h"

#include <algorithm>

#include "arith/bounds_checks.h"
#include "ir/printer.h"
#include "ir/visit.h"
#include "lower/lower.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

constexpr int64_t kCacheLineBytes = 64;

void add_once(std::vector<std::string>& lines, std::string line) {
  if (std::ranges::count(lines, line) == 0) lines.push_back(std::move(line));
}

/// How an access moves from one value of `var` to the next, and what that costs in a vector or in a scalar loop.
/// It is empty for one that a scalar loop does not move, which costs nothing.
std::string cost_of(const Access& access, const Expr& var, bool is_in_vectors) {
  const Expr index = without_checks(access.indices[0]).expr();
  const auto with = [&](const std::string& pattern, const char* in_vectors, const char* in_scalars) {
    return fmt::format("{}: {}", pattern, is_in_vectors ? in_vectors : in_scalars);
  };
  if (!uses(index, var)) return is_in_vectors ? "at one place: one scalar serves all lanes" : "";
  constexpr const char* kByLane = "one access for each lane";
  for (const Expr& read : loads_in(index)) {
    if (uses(read, var))
      return with("at places that " + quote(read->buffer->name) + " decides", kByLane, "each may miss the cache");
  }
  const std::optional<Expr> step = linear_coefficient(index, var);
  if (!step) return with("at uneven steps", kByLane, "each index is computed anew");
  if (is_int(*step, 1) || is_int(*step, -1))
    return with("in order", "one access for each vector", "neighbours share a cache line");
  const bool is_near = as_int(*step) && std::abs(*as_int(*step)) * size_of(access.buffer->dtype) < kCacheLineBytes;
  return with(str(*step) + " elements apart", is_near ? kByLane : "one access and one cache line for each lane",
              is_near ? "neighbours share a cache line" : "a new cache line each time");
}

bool has_vectors(const Stmt& s) {
  bool found = false;
  visit_exprs(s, [&](const Expr& e) { found |= e->lanes > 1; });
  return found;
}

struct LoopReport {
  std::string heading;
  bool is_refused = false;
  std::vector<std::string> accesses;
};

class Reporter {
 public:
  Reporter(const Kernel& kernel, int lanes) : lanes_(lanes) { walk(lower_until_vectors(kernel).body, {}, "it"); }

  /// The copies of a loop that unrolling, peeling or a reduction's start have made share one report.
  const std::vector<LoopReport>& reports() const { return reports_; }

 private:
  /// `around` is the innermost loop around `s`, as the report names it.
  void walk(const Stmt& s, Facts facts, std::string around) {
    if (s->body.empty() && has_vectors(s))
      entry(around + " runs vector code that is written out, such as an intrinsic's");
    if (s->kind == StmtKind::For) {
      around = "loop " + quote(s->var->text);
      const bool is_marked = s->loop_kind == LoopKind::Vectorized;
      const bool is_innermost = !has_loop(s->body[0]) && !has_vectors(s);
      if ((is_marked || is_innermost) && report(s, around, is_marked, facts)) return;
      facts.enter(loop_of(s));
    }
    for (const Stmt& child : s->body) {
      if (child->kind == StmtKind::Let) facts.define(child->var, child->args[0]);
      walk(child, facts, around);
    }
  }

  /// Returns whether the loop runs in vectors.
  bool report(const Stmt& loop, const std::string& name, bool is_marked, const Facts& facts) {
    const std::string obstacle = loop->mark == LoopMark::Serial && !is_marked
                                     ? "its iterations must run in order"
                                     : obstacle_to_vectors(loop, lanes_, facts);
    const bool is_in_vectors = is_marked && obstacle.empty();
    LoopReport& report = entry(name + verdict(loop->mark, is_marked, obstacle));
    report.is_refused = is_marked && !is_in_vectors;
    if (is_in_vectors || !has_loop(loop->body[0])) list_accesses(loop, is_in_vectors, facts, report.accesses);
    return is_in_vectors;
  }

  static std::string verdict(LoopMark mark, bool is_marked, const std::string& obstacle) {
    if (!obstacle.empty()) return " is not vectorized, since " + obstacle;
    if (is_marked) return " is vectorized";
    if (mark == LoopMark::Reduction)
      return " is not vectorized, since it is a reduction; move another loop inside it, or use rfactor";
    return " is not vectorized, since no step asks for that";
  }

  LoopReport& entry(const std::string& heading) {
    const auto found = std::ranges::find(reports_, heading, &LoopReport::heading);
    return found == reports_.end() ? reports_.emplace_back(LoopReport{heading}) : *found;
  }

  void list_accesses(const Stmt& loop, bool is_in_vectors, Facts facts, std::vector<std::string>& lines) const {
    Expr var = loop->var;
    Stmt body = loop->body[0];
    if (is_in_vectors) {
      // A division of the loop's variable may be the same in all the lanes of one vector.
      const Loop vector{variable("vector"), ceil_div(loop->args[0], lanes_)};
      facts.enter(vector);
      facts.bound(var = variable("lane"), 0, lanes_ - 1);
      body = simplify(Substitution(loop->var, vector.var * lanes_ + var)(body), facts);
    }
    Substitution names;
    visit(body, [&](const Stmt& s) {
      if (s->kind == StmtKind::Let && !s->args[0]->has_call) names.set(s->var, names(s->args[0]));
    });
    for (const auto& [verb, accesses] : {std::pair("reads", reads_of(body)), std::pair("writes", writes_of(body))}) {
      for (const Access& access : accesses) {
        const std::string cost = cost_of({access.buffer, names(access.indices)}, var, is_in_vectors);
        if (!cost.empty()) add_once(lines, fmt::format("{} {} {}", verb, quote(access.buffer->name), cost));
      }
    }
  }

  int lanes_;
  std::vector<LoopReport> reports_;
};

}  // namespace

std::string report_on_loops(const std::string& title, const Kernel& kernel, int lanes) {
  std::vector<std::string> threaded;
  visit(kernel.body, [&](const Stmt& s) {
    if (s->kind == StmtKind::For && s->loop_kind == LoopKind::Parallel) add_once(threaded, quote(s->var->text));
  });
  std::string text = title + (threaded.empty() ? " runs on one thread, since no loop is parallel"
                                               : " shares loop " + join(threaded) + " among threads");
  const Reporter reporter(kernel, lanes);
  for (const LoopReport& report : reporter.reports()) {
    text += "\n  " + report.heading;
    for (const std::string& access : report.accesses) text += "\n    " + access;
  }
  return text;
}

std::vector<std::string> refused_vectors(const Kernel& kernel, int lanes) {
  std::vector<std::string> sentences;
  if (!has_loop(kernel.body, [](LoopKind kind) { return kind == LoopKind::Vectorized; })) return sentences;
  const Reporter reporter(kernel, lanes);
  for (const LoopReport& report : reporter.reports()) {
    if (report.is_refused) sentences.push_back(report.heading);
  }
  return sentences;
}

}  // namespace treadle
