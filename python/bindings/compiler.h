#pragma once

// What the files of treadle._compiler share. Its classes are private: the Python package wraps each one.

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "driver/compile.h"
#include "driver/progress.h"
#include "ir/stage.h"
#include "shared.h"

namespace treadle::python {

/// How Python holds a shared, immutable node.
template <class Pointer>
struct Handle {
  Pointer pointer;
};

/// Makes such a pointer cross as its `Handle`, and null as None.
template <class Pointer>
struct HandleCaster {
  using Value = Pointer;
  static constexpr auto Name = nb::detail::const_name("object");
  template <class T>
  using Cast = nb::detail::movable_cast_t<T>;
  template <class T>
  static constexpr bool can_cast() {
    return true;
  }
  explicit operator Pointer*() { return &value; }
  explicit operator Pointer&() { return value; }
  explicit operator Pointer&&() { return std::move(value); }
  Pointer value;

  bool from_python(nb::handle source, uint32_t /*flags*/, nb::detail::cleanup_list* /*cleanup*/) noexcept {
    const Handle<Pointer>* handle = nullptr;
    if (!source.is_none() && !nb::try_cast(source, handle)) return false;
    value = handle ? handle->pointer : nullptr;
    return true;
  }

  static nb::handle from_cpp(const Pointer& pointer, nb::rv_policy /*policy*/,
                             nb::detail::cleanup_list* /*cleanup*/) noexcept {
    return (pointer ? nb::cast(Handle<Pointer>{pointer}) : nb::none()).release();
  }
};

using CalleePointer = std::shared_ptr<const Callee>;
using ReducerPointer = std::shared_ptr<const Reducer>;

DType dtype_named(std::string_view name);

void bind_ir(nb::module_& m);
void bind_graph(nb::module_& m);
void bind_schedule(nb::module_& m);
void bind_onnx(nb::module_& m);
void bind_tune(nb::module_& m);

/// Issues a Python warning, with or without the GIL.
void warn(const std::string& text);

/// Calls `compile` with options that also show a long compile's progress on a terminal.
template <class Compile>
auto with_progress(CompileOptions options, Compile compile) {
  ProgressLine line(std::chrono::seconds(1));
  options.progress = [&line, given = options.progress](std::string_view phase, size_t done, size_t total) {
    given(phase, done, total);
    line.update(fmt::format("treadle: {}", phase), done, total);
  };
  return compile(options);
}

}  // namespace treadle::python

namespace nanobind::detail {

template <>
struct type_caster<treadle::Stmt> : treadle::python::HandleCaster<treadle::Stmt> {};
template <>
struct type_caster<treadle::Buffer> : treadle::python::HandleCaster<treadle::Buffer> {};
template <>
struct type_caster<treadle::python::CalleePointer> : treadle::python::HandleCaster<treadle::python::CalleePointer> {};
template <>
struct type_caster<treadle::python::ReducerPointer> : treadle::python::HandleCaster<treadle::python::ReducerPointer> {};

}  // namespace nanobind::detail
