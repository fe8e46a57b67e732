#pragma once

// What the host program does between kernels. A graph and a plan share these, and differ only in the type of a body.

#include <array>
#include <span>
#include <variant>

#include "graph/value.h"

namespace treadle {

/// Gives a symbol its value at run time. This is how a shape depends on data.
struct Bind {
  Expr symbol;
  Expr value;
};

/// Fails the call unless a condition on symbols holds. `check` is a Check expression.
struct Require {
  Expr check;
};

/// Runs the first arm if the condition holds, else the second. They read the tensors around them.
template <class Body>
struct BranchOf {
  Expr condition;
  std::array<std::shared_ptr<const Body>, 2> arms;
  Exprs symbols;  ///< The dimensions of the results that depend on the arm, and are bound here.
};

/// Runs a body again and again. Its inputs are the carried values. Its outputs are their next values, and then those
/// that are stacked, one for each iteration. The results are in the same order.
template <class Body>
struct RepeatOf {
  Expr limit;      ///< The most iterations.
  Expr iteration;  ///< The symbol that counts them.
  Expr proceeds;   ///< Whether another may follow, in terms of the body's symbols.
  Values initial;
  std::shared_ptr<const Body> body;
  Exprs varying;  ///< The dimensions of the body's inputs that change, and are bound in each iteration.
  Exprs symbols;  ///< The dimensions of the results that are bound here.
};

/// The definition of a graph's node or a plan's step: one of the kinds of `Work`, or one of the above.
template <class Body, class... Work>
struct WorkOrControl : std::variant<Work..., Bind, Require, BranchOf<Body>, RepeatOf<Body>> {
  using std::variant<Work..., Bind, Require, BranchOf<Body>, RepeatOf<Body>>::variant;

  /// The arms of a branch, or the body of a loop.
  std::span<const std::shared_ptr<const Body>> bodies() const {
    if (const auto* branch = std::get_if<BranchOf<Body>>(this)) return branch->arms;
    if (const auto* repeat = std::get_if<RepeatOf<Body>>(this)) return {&repeat->body, 1};
    return {};
  }

  /// Replaces each of those by what `rewriter` makes of a copy.
  template <class Rewriter>
  void rewrite_bodies(const Rewriter& rewriter) {
    const auto replace = [&](std::shared_ptr<const Body>& body) {
      body = std::make_shared<const Body>(rewriter(*body));
    };
    if (auto* branch = std::get_if<BranchOf<Body>>(this)) {
      for (auto& arm : branch->arms) replace(arm);
    }
    if (auto* repeat = std::get_if<RepeatOf<Body>>(this)) replace(repeat->body);
  }
};

}  // namespace treadle
