#include <algorithm>

#include "arith/facts.h"
#include "compiler.h"
#include "ir/printer.h"
#include "ir/readable.h"
#include "ir/syntax.h"
#include "ir/verifier.h"
#include "ir/visit.h"
#include "ops/scalar.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle::python {
namespace {

using namespace nb::literals;

constexpr std::string_view kLeaves[] = {"const", "var", "load", "address", "call", "check", "cast", "bitcast"};
constexpr std::string_view kStmtKinds[] = {"block", "for",          "if",       "let",    "alloc", "view",
                                           "store", "masked_store", "evaluate", "invoke", "while", "atomic"};

std::string_view name_of(const Expr& e) {
  const Op op = e->op;
  if (op == Op::Dot) return e->text;
  if (op <= Op::Bitcast) return kLeaves[static_cast<int>(op)];
  const auto* found = std::ranges::find(syntax::kOperators, op, &syntax::Operator::op);
  return found != std::end(syntax::kOperators) ? found->text : op == Op::Ramp ? "ramp" : "broadcast";
}

template <class Enum, size_t N>
Enum enum_named(const std::string_view (&words)[N], std::string_view word) {
  return static_cast<Enum>(std::ranges::find(words, word) - words);
}

/// A Python object that may be dropped on any thread.
std::shared_ptr<void> keep(const nb::object& object) {
  if (object.is_none()) return nullptr;
  return {object.inc_ref().ptr(), [](void* pointer) {
            const nb::gil_scoped_acquire locked;
            nb::handle(static_cast<PyObject*>(pointer)).dec_ref();
          }};
}

void bind_expressions(nb::module_& m) {
  nb::class_<Expr>(m, "Expr")
      .def_prop_ro("op", [](const Expr& e) { return name_of(e); })
      .def_prop_ro("dtype", [](const Expr& e) { return str(e->dtype); })
      .def_prop_ro("lanes", [](const Expr& e) { return e->lanes; })
      .def_prop_ro("args", [](const Expr& e) { return e->args; })
      .def_prop_ro("text", [](const Expr& e) { return to_python(e->text); })
      .def_prop_ro("buffer", [](const Expr& e) { return e->buffer; })
      .def_prop_ro("hash", [](const Expr& e) { return e->hash; })
      .def_prop_ro("has_call", [](const Expr& e) { return e->has_call; })
      .def_prop_ro("value", [](const Expr& e) { return to_python(e->dtype, e->value); })
      .def("same", [](const Expr& a, const Expr& b) { return same(a, b); })
      .def("uses", [](const Expr& e, const Expr& var) { return uses(e, var); })
      .def("simplified", [](const Expr& e) { return Facts().simplify(e); })
      .def("substitute",
           [](const Expr& e, const Exprs& vars, const Exprs& values) { return Substitution(vars, values)(e); })
      .def("__str__", [](const Expr& e) { return to_python(str(e)); });
  m.def("constant", [](std::string_view dtype, nb::handle value) {
    return Expr(dtype_named(dtype), scalar_from_python(value, dtype_named(dtype)));
  });
  m.def("variable", [](std::string name, std::string_view dtype, std::string_view sort) {
    return variable(std::move(name), dtype_named(dtype), enum_named<Sort>(syntax::kSorts, sort));
  });
  m.def("variable_for", variable_for);
  m.def("apply", [](std::string_view op, const Exprs& args) {
    verify_operands(syntax::op_named(op), args);
    return apply(syntax::op_named(op), args);
  });
  m.def("cast", [](std::string_view dtype, const Expr& e) { return cast(dtype_named(dtype), e); });
  m.def("bitcast", [](std::string_view dtype, const Expr& e) { return bitcast(dtype_named(dtype), e); });
  m.def("load", load);
  m.def("address", address);
  m.def("ramp", ramp);
  m.def("broadcast", broadcast);
  m.def("scalar_function", ops::scalar::call);
  m.def("view_argument", view_argument);
  m.def("checked", [](const Expr& condition, const Expr& value, std::string_view message) {
    return checked(condition, value, escape_braces(message));
  });
  m.def("call", [](const CalleePointer& callee, std::string_view dtype, const Exprs& args, int lanes) {
    return call(callee, dtype_named(dtype), args, lanes);
  });

  const nb::class_<Handle<CalleePointer>> opaque_callee(m, "Callee");
  m.def(
      "callee",
      [](int kind, std::string name, std::string library, std::vector<std::string> features, const nb::object& object,
         bool returns_value) {
        return std::make_shared<const Callee>(Callee{static_cast<Callee::Kind>(kind), std::move(name),
                                                     std::move(library), std::move(features), keep(object),
                                                     returns_value});
      },
      "kind"_a, "name"_a, "library"_a, "features"_a, "object"_a.none(), "returns_value"_a);

  using BufferHandle = Handle<Buffer>;
  nb::class_<BufferHandle>(m, "Buffer")
      .def_prop_ro("name", [](const BufferHandle& b) { return to_python(b.pointer->name); })
      .def_prop_ro("dtype", [](const BufferHandle& b) { return str(b.pointer->dtype); })
      .def_prop_ro("shape", [](const BufferHandle& b) { return b.pointer->shape; })
      .def_prop_ro("strides", [](const BufferHandle& b) { return b.pointer->strides; });
  m.def("buffer", [](std::string name, std::string_view dtype, Exprs shape) {
    return make_buffer(std::move(name), dtype_named(dtype), std::move(shape));
  });
}

void bind_statements(nb::module_& m) {
  using StmtHandle = Handle<Stmt>;
  nb::class_<StmtHandle>(m, "Stmt")
      .def_prop_ro("kind", [](const StmtHandle& s) { return kStmtKinds[static_cast<int>(s.pointer->kind)]; })
      .def_prop_ro("var", [](const StmtHandle& s) { return s.pointer->var; })
      .def_prop_ro("buffer", [](const StmtHandle& s) { return s.pointer->buffer; })
      .def_prop_ro("args", [](const StmtHandle& s) { return s.pointer->args; })
      .def_prop_ro("body", [](const StmtHandle& s) { return s.pointer->body; })
      .def_prop_ro("loop_kind",
                   [](const StmtHandle& s) { return syntax::kLoopKinds[static_cast<int>(s.pointer->loop_kind)]; })
      .def("__str__", [](const StmtHandle& s) { return to_python(readable(s.pointer, true)); });
  m.def("block", block);
  m.def("for_loop",
        [](const Expr& var, const Expr& extent, std::string_view mark, std::string_view kind, const Stmt& body) {
          return for_loop(
              {var, extent, enum_named<LoopMark>(syntax::kMarks, mark), enum_named<LoopKind>(syntax::kLoopKinds, kind)},
              body);
        });
  m.def("if_then", if_then);
  m.def("let", let);
  m.def("alloc", alloc);
  m.def("store", store);
  m.def("atomic", [](std::string_view op, const Buffer& buffer, const Exprs& indices, const Expr& value) {
    return atomic(syntax::op_named(op), buffer, indices, value);
  });
  m.def("evaluation", evaluation);
  m.def("substitute",
        [](const Stmt& s, const Exprs& vars, const Exprs& values) { return Substitution(vars, values)(s); });
  m.def("rewrite_stmts", [](const Stmt& s, const StmtRewriter& rewriter) { return rewrite(s, rewriter); });
  m.def("rewrite_exprs", [](const Stmt& s, const ExprRewriter& rewriter) { return rewrite_exprs(s, rewriter); });

  nb::class_<Kernel>(m, "Kernel")
      .def_prop_ro("name", [](const Kernel& k) { return to_python(k.name); })
      .def_prop_ro("buffers", [](const Kernel& k) { return k.buffers; })
      .def_prop_ro("body", [](const Kernel& k) { return k.body; })
      .def_prop_ro("attributes", [](const Kernel& k) { return k.attributes; })
      .def("with_body", with_body)
      .def("readable", [](const Kernel& k, bool shows_checks) { return to_python(readable(k, shows_checks)); })
      .def("__str__", [](const Kernel& k) { return to_python(str(k)); });
}

}  // namespace

DType dtype_named(std::string_view name) {
  if (const auto dtype = parse_dtype(name)) return *dtype;
  fail("the dtype {} is not supported", name);
}

void bind_ir(nb::module_& m) {
  bind_expressions(m);
  bind_statements(m);
}

}  // namespace treadle::python
