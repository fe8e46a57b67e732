#pragma once

// The op table: every op that a front end can call by name. Each family's file ends with its rows, and a row takes its
// parameters from the op's own signature. The Python bindings are this table.

#include <optional>
#include <variant>

#include "graph/builder.h"
#include "support/error.h"

namespace treadle::ops {

/// An argument as a dynamic language gives it. The first alternative is an absent one.
struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, Value, Expr, int64_t, double, std::string, std::shared_ptr<const Reducer>, List> held;

  bool is_absent() const { return std::holds_alternative<std::monostate>(held); }

  template <class T>
  const T& get() const {
    if (!std::holds_alternative<T>(held)) bug("an argument of an op has the wrong type");
    return std::get<T>(held);
  }
};

// `read` converts an argument to a parameter's type.

/// An absent one is null.
void read(const Argument& argument, Value& value);
void read(const Argument& argument, Expr& e);
void read(const Argument& argument, double& number);
/// These two go by name.
void read(const Argument& argument, DType& dtype);
void read(const Argument& argument, Op& op);
inline void read(const Argument& argument, std::string& text) { text = argument.get<std::string>(); }
inline void read(const Argument& argument, std::shared_ptr<const Reducer>& reducer) {
  reducer = argument.get<std::shared_ptr<const Reducer>>();
}

template <class T>
  requires std::is_integral_v<T> || std::is_enum_v<T>
void read(const Argument& argument, T& number) {
  number = static_cast<T>(argument.get<int64_t>());
}

template <class T>
void read(const Argument& argument, std::vector<T>& items) {
  for (const Argument& item : argument.get<Argument::List>()) read(item, items.emplace_back());
}

template <class T>
void read(const Argument& argument, std::optional<T>& option) {
  if (!argument.is_absent()) read(argument, option.emplace());
}

template <class... T>
void read_all(std::span<const Argument> arguments, T&... parameters) {
  if (arguments.size() != sizeof...(T)) bug("{} arguments are given for {} parameters", arguments.size(), sizeof...(T));
  auto next = arguments.begin();
  (read(*next++, parameters), ...);
}

/// A struct comes as a list of the members that its `fields` names.
template <class T>
  requires requires(T& options) { options.fields(); }
void read(const Argument& argument, T& options) {
  std::apply([&](auto&... fields) { read_all(argument.get<Argument::List>(), fields...); }, options.fields());
}

/// An op gives one value or a list of them.
using Result = std::variant<Value, Values>;

struct TableRow {
  std::string_view name;
  Result (*call)(GraphBuilder&, std::span<const Argument>);
};

template <class Returned, class... Parameters>
Result call_with(Returned (*op)(GraphBuilder&, Parameters...), GraphBuilder& g, std::span<const Argument> arguments) {
  std::tuple<std::remove_cvref_t<Parameters>...> parameters;
  std::apply([&](auto&... each) { read_all(arguments, each...); }, parameters);
  const auto call = [&](const auto&... each) { return op(g, each...); };
  if constexpr (std::is_void_v<Returned>) {
    std::apply(call, parameters);
    return Values();
  } else {
    return std::apply(call, parameters);
  }
}

/// The row for a function whose first parameter is the builder.
template <auto Function>
constexpr TableRow row(std::string_view name) {
  return {name, [](GraphBuilder& g, std::span<const Argument> arguments) { return call_with(Function, g, arguments); }};
}

/// Adds the op of this name.
Result call_op(GraphBuilder& g, std::string_view name, std::span<const Argument> arguments);

// The rows of each family.
std::span<const TableRow> activations_rows();
std::span<const TableRow> compaction_rows();
std::span<const TableRow> creation_rows();
std::span<const TableRow> elementwise_rows();
std::span<const TableRow> factorization_rows();
std::span<const TableRow> gather_rows();
std::span<const TableRow> linear_algebra_rows();
std::span<const TableRow> matmul_rows();
std::span<const TableRow> movement_rows();
std::span<const TableRow> nms_rows();
std::span<const TableRow> normalization_rows();
std::span<const TableRow> quantization_rows();
std::span<const TableRow> random_rows();
std::span<const TableRow> reduction_rows();
std::span<const TableRow> resize_rows();
std::span<const TableRow> roi_rows();
std::span<const TableRow> sampling_rows();
std::span<const TableRow> scan_rows();
std::span<const TableRow> segment_rows();
std::span<const TableRow> signal_rows();
std::span<const TableRow> sort_rows();
std::span<const TableRow> sparse_rows();
std::span<const TableRow> transformer_rows();
std::span<const TableRow> transposed_window_rows();
std::span<const TableRow> window_rows();

}  // namespace treadle::ops
