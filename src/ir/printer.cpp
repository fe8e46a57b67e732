#include "ir/printer.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "ir/syntax.h"
#include "support/text.h"

namespace treadle {
namespace {

std::string spell(const std::string& name) {
  const bool plain = !name.empty() && syntax::starts_word(name[0]) &&
                     std::ranges::all_of(name, syntax::continues_word) &&
                     std::ranges::count(syntax::kKeywords, name) == 0;
  return plain ? name : quote(name);
}

std::string literal(const Expr& e) {
  const DType t = e->dtype;
  if (t == DType::Bool) return e->value.i ? "true" : "false";
  if (t == DType::I64) return std::to_string(e->value.i);
  if (!is_float(t)) return fmt::format("{}({})", str(t), e->value.i);
  const double value = e->value.f;
  const std::string digits = t == DType::F64 ? fmt::format("{}", value) : fmt::format("{}", static_cast<float>(value));
  return t == DType::F32 && std::isfinite(value) ? digits + "f" : fmt::format("{}({})", str(t), digits);
}

std::string word(std::string_view text) { return text.empty() ? "" : " " + std::string(text); }

}  // namespace

std::string Printer::name(uint64_t serial, const std::string& wanted) {
  auto [entry, is_new] = names_.try_emplace(serial);
  if (is_new) {
    entry->second = spell(unique_name(anonymous_ ? "v" + std::to_string(names_.size()) : wanted,
                                      [&](const std::string& name) { return taken_.insert(name).second; }));
  }
  return entry->second;
}

std::string Printer::print(const Exprs& exprs) {
  return join(exprs, [&](const Expr& e) { return print(e); });
}

std::string Printer::print(const Expr& e, int outer_precedence) {
  const auto element = [&](const Exprs& indices) {
    const std::string buffer = name(e->buffer);
    return buffer + "[" + print(indices) + "]";
  };
  switch (e->op) {
    case Op::Const: return literal(e);
    case Op::Var: return name(e->newest, e->text);
    case Op::Load: return element(e->args);
    case Op::Address: return "address(" + element(e->args) + ")";
    case Op::MaskedLoad: {
      const std::string source = element({e[0]});
      return fmt::format("masked({}, {})", source, print(e[1]));
    }
    case Op::Call:
      return fmt::format("call<{}>({}{}{})", str(e->dtype), quote(e->text), e->args.empty() ? "" : ", ",
                         print(e->args));
    case Op::Dot: return fmt::format("{}({})", e->text, print(e->args));
    case Op::Check: return fmt::format("check({}, {})", quote(e->text), print(e->args));
    case Op::Cast: return fmt::format("cast<{}>({})", str(e->dtype), print(e[0]));
    case Op::Bitcast: return fmt::format("bitcast<{}>({})", str(e->dtype), print(e[0]));
    case Op::Ramp: return fmt::format("ramp<{}>({})", e->lanes, print(e->args));
    case Op::Broadcast: return fmt::format("broadcast<{}>({})", e->lanes, print(e[0]));
    default: return print_operation(e, outer_precedence);
  }
}

std::string Printer::print_operation(const Expr& e, int outer_precedence) {
  const syntax::Operator& info = *std::ranges::find(syntax::kOperators, e->op, &syntax::Operator::op);
  if (info.precedence == 0) return fmt::format("{}({})", info.text, print(e->args));
  const std::string left = print(e[0], info.precedence);
  const std::string text = fmt::format("{} {} {}", left, info.text, print(e[1], info.precedence + 1));
  return info.precedence < outer_precedence ? "(" + text + ")" : text;
}

std::string Printer::declare(const Buffer& buffer) {
  std::string text = name(buffer);
  text += fmt::format(": {}[{}]", str(buffer->dtype), print(buffer->shape));
  if (same(buffer->strides, make_buffer("", buffer->dtype, buffer->shape)->strides)) return text;
  return text + " strides(" + print(buffer->strides) + ")";
}

std::string Printer::braces(const Stmt& body, int indent) {
  return "{\n" + print(body, indent + 2) + std::string(indent, ' ') + "}";
}

std::string Printer::print_line(const Stmt& s, int indent) {
  const Exprs& args = s->args;
  std::string text;
  switch (s->kind) {
    case StmtKind::Block: return braces(s, indent);
    case StmtKind::For:
      text = "for " + print(s->var);
      text += fmt::format(" in range({}){}{}", print(args[0]), word(syntax::kMarks[static_cast<int>(s->mark)]),
                          word(syntax::kLoopKinds[static_cast<int>(s->loop_kind)]));
      if (args.size() > 1) text += " grain(" + print(args[1]) + ")";
      return text + " " + braces(s->body[0], indent);
    case StmtKind::If:
      text = "if " + print(args[0]);
      text += " " + braces(s->body[0], indent);
      return s->body.size() > 1 ? text + " else " + braces(s->body[1], indent) : text;
    case StmtKind::While: text = "while " + print(args[0]); return text + " " + braces(s->body[0], indent);
    case StmtKind::Let: text = "let " + print(s->var); return text + " = " + print(args[0]);
    case StmtKind::Alloc: return "alloc " + declare(s->buffer);
    case StmtKind::View: text = "view " + declare(s->buffer); return text + " at " + print(args[0]);
    case StmtKind::Store: text = print(load(s->buffer, indices_of(s))); return text + " = " + print(args[0]);
    case StmtKind::Atomic:
      text = fmt::format("atomic {} {}", syntax::text_of(s->op), print(load(s->buffer, indices_of(s))));
      return text + " = " + print(args[0]);
    case StmtKind::MaskedStore:
      text = print(load(s->buffer, {args[1]}));
      text += " = " + print(args[0]);
      return text + " when " + print(args[2]);
    case StmtKind::Evaluate: return "eval " + print(args[0]);
    case StmtKind::Invoke: return fmt::format("invoke {}({})", spell(s->text), print(args));
  }
  return text;
}

std::string Printer::print(const Stmt& s, int indent) {
  std::string text;
  for (const Stmt& line : statements_of(s)) {
    text += std::string(indent, ' ') + print_line(line, indent) + "\n";
  }
  return text;
}

std::string Printer::print(const Kernel& kernel) {
  std::vector<std::string> parameters;
  for (const Expr& scalar : kernel.scalars) {
    const auto type = scalar->dtype == DType::I64 ? syntax::kSorts[static_cast<int>(scalar->sort)] : str(scalar->dtype);
    parameters.push_back(fmt::format("{}: {}", print(scalar), type));
  }
  for (const Buffer& buffer : kernel.buffers) parameters.push_back(declare(buffer));
  std::string text = fmt::format("kernel {}({}) ", anonymous_ ? "k" : spell(kernel.name), join(parameters));
  if (!kernel.attributes.empty() && !anonymous_) text += str(kernel.attributes) + " ";
  return text + braces(kernel.body, 0) + "\n";
}

std::string str(const Expr& e) { return Printer().print(e); }
std::string str(const Exprs& exprs) { return "(" + Printer().print(exprs) + ")"; }
std::string str(const Stmt& s) { return Printer().print(s); }
std::string str(const Kernel& kernel) { return Printer().print(kernel); }

std::string str(const Attributes& attributes) {
  return "attrs(" + join(attributes, [](const auto& pair) { return quote(pair.first) + ": " + quote(pair.second); }) +
         ")";
}

std::string fingerprint(const Kernel& kernel) { return Printer(true).print(kernel); }

}  // namespace treadle
