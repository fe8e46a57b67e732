#include "ir/expr.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cmath>

#include "ir/dot.h"
#include "ir/evaluate.h"
#include "ir/tiny_types.h"
#include "support/bytes.h"
#include "support/error.h"

namespace treadle {
namespace {

uint64_t next_serial() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

uint64_t mix(uint64_t hash, uint64_t value) { return (std::rotl(hash, 23) ^ value) * 0x9e3779b97f4a7c15; }

uint64_t pattern_of(const ExprNode& node) {
  return is_float(node.dtype) ? std::bit_cast<uint64_t>(node.value.f) : static_cast<uint64_t>(node.value.i);
}

bool exceeds(const Expr& e, int64_t limit) {
  const auto value = as_int(e);
  return value && (*value > limit || *value < -limit);
}

bool introduces_wrapping(const ExprNode& node) {
  constexpr int64_t kLargestScale = int64_t{1} << 36;
  switch (node.op) {
    case Op::Const: return node.dtype == DType::I64 && (node.value.i > 2 * kMaxSize || node.value.i < -2 * kMaxSize);
    case Op::Var: return node.sort == Sort::Data;
    case Op::Mul: return exceeds(node.args[0], kLargestScale) || exceeds(node.args[1], kLargestScale);
    case Op::Cast: return node.args[0]->dtype != DType::Bool;
    case Op::Call: return node.callee != nullptr || node.text == Service::kFetch;
    case Op::Load:
    case Op::MaskedLoad:
    case Op::Bitcast:
    case Op::Shl:
    case Op::Pow: return true;
    default: return false;
  }
}

/// Gives literals the type of the operand beside them, and scalars the lanes of the vectors beside them.
void match_operands(Op op, Exprs& args) {
  const auto values = args.begin() + (op == Op::Select || op == Op::If ? 1 : 0);
  const auto is_literal = [](const Expr& e) {
    return e->op == Op::Const && (e->dtype == DType::I64 || e->dtype == DType::F64);
  };
  const auto typed = std::find_if_not(values, args.end(), is_literal);
  const DType dtype = (typed == args.end() ? *values : *typed)->dtype;
  int lanes = 1;
  for (const Expr& arg : args) lanes = std::max(lanes, arg->lanes);
  for (auto arg = values; arg != args.end(); ++arg) {
    if (is_literal(*arg)) *arg = cast(dtype, *arg);
    if ((*arg)->dtype != dtype) bug("operands of types {} and {} do not match", str(dtype), str((*arg)->dtype));
    *arg = broadcast(*arg, lanes);
  }
}

/// The result of an operation that one constant operand decides, or nothing.
Expr fold_identity(Op op, const Exprs& args) {
  if (op == Op::Select || op == Op::If) return args[0]->op == Op::Const ? args[is_int(args[0], 1) ? 1 : 2] : Expr();
  if (args.size() != 2 || args[0]->has_call || args[1]->has_call) return {};
  const Expr& a = args[0];
  const Expr& b = args[1];
  if (a->dtype == DType::Bool && (op == Op::And || op == Op::Or)) {
    if (a->op == Op::Const) return is_int(a, op == Op::And) ? b : a;
    if (b->op == Op::Const) return is_int(b, op == Op::And) ? a : b;
  }
  if (!is_integer(a->dtype)) return {};
  if ((op == Op::Add || op == Op::Sub) && is_int(b, 0)) return a;
  if ((op == Op::Mul || op == Op::Div || op == Op::TruncDiv) && is_int(b, 1)) return a;
  if ((op == Op::Add && is_int(a, 0)) || (op == Op::Mul && (is_int(a, 1) || is_int(b, 0)))) return b;
  if (op == Op::Mul && is_int(a, 0)) return a;
  return {};
}

constexpr int64_t kSmallNumbers = 257;

std::array<ExprNode, kSmallNumbers> small_numbers() {
  std::array<ExprNode, kSmallNumbers> nodes;
  for (int64_t i = 0; i < kSmallNumbers; ++i) nodes[i] = *make_expr({.dtype = DType::I64, .value = {.i = i}}).get();
  return nodes;
}

template <class T>
int order(const T& a, const T& b) {
  return a < b ? -1 : b < a;
}

}  // namespace

Expr::Expr(DType dtype, Scalar value) {
  // Index arithmetic makes small numbers all the time. These live for ever, so their pointers count no references.
  static const auto* const kSmall = new std::array(small_numbers());
  if (dtype == DType::I64 && value.i >= 0 && value.i < kSmallNumbers) {
    node_ = {std::shared_ptr<void>(), &(*kSmall)[value.i]};
  } else {
    *this = make_expr({.dtype = dtype, .value = normalize(dtype, value)});
  }
}

Expr make_expr(ExprNode node) {
  constexpr uint32_t kSaturated = 1U << 30;
  node.newest = node.op == Op::Var ? next_serial() : 0;
  node.hash = mix(mix(static_cast<uint64_t>(node.op) * 16 + static_cast<uint64_t>(node.dtype), node.newest),
                  node.buffer ? node.buffer->serial : pattern_of(node));
  node.size = node.depth = 1;
  node.may_wrap = introduces_wrapping(node);
  node.has_load = node.op == Op::Load || node.op == Op::MaskedLoad;
  node.has_check = node.op == Op::Check;
  node.has_call = node.op == Op::Call;
  for (const Expr& arg : node.args) {
    node.hash = mix(node.hash, arg->hash);
    node.newest = std::max(node.newest, arg->newest);
    node.size = std::min(node.size + arg->size, kSaturated);
    node.depth = std::max(node.depth, arg->depth + 1);
    node.may_wrap |= arg->may_wrap;
    node.has_load |= arg->has_load;
    node.has_check |= arg->has_check;
    node.has_call |= arg->has_call;
  }
  if (node.depth > kMaxExpressionDepth)
    fail("an expression is nested more than {} deep; use a loop, or a tensor for a part of it", kMaxExpressionDepth);
  return Expr(std::make_shared<const ExprNode>(std::move(node)));
}

Expr with_args(const Expr& e, Exprs args) {
  if (std::ranges::equal(args, e->args, &Expr::is)) return e;
  if (e->op == Op::Cast) return cast(e->dtype, args[0]);
  if (e->op == Op::Bitcast) return bitcast(e->dtype, args[0]);
  if (e->op == Op::Check && is_int(args[0], 1)) return args[1];
  if (e->op == Op::Dot) return dot(instruction_of(e), args[0], args[1], args[2]);
  if (e->op >= Op::Neg && e->op <= Op::If) return apply(e->op, std::move(args));
  ExprNode node = *e.get();
  node.args = std::move(args);
  return make_expr(std::move(node));
}

Expr variable(std::string name, DType dtype, Sort sort) {
  return make_expr({.op = Op::Var, .dtype = dtype, .text = std::move(name), .sort = sort});
}

Expr variable_for(std::string name, const Expr& value) {
  return make_expr({.op = Op::Var,
                    .dtype = value->dtype,
                    .lanes = value->lanes,
                    .text = std::move(name),
                    .sort = value->may_wrap ? Sort::Data : Sort::Index});
}

Expr number(DType dtype, double value) { return cast(dtype, value); }

Expr identity_of(Op op, DType dtype) {
  if (op == Op::Min || op == Op::Max) return {dtype, op == Op::Min ? highest(dtype) : lowest(dtype)};
  return number(dtype, op == Op::Mul ? 1 : 0);
}

Expr apply(Op op, Exprs args) {
  if (op >= Op::ReduceAdd) return make_expr({.op = op, .dtype = args[0]->dtype, .args = args});
  if (op == Op::PackBits) return make_expr({.op = op, .dtype = DType::U64, .args = args});
  if (op == Op::Shuffle || op == Op::Compress) {
    const int lanes = op == Op::Shuffle ? static_cast<int>(args.size()) - 2 : args[0]->lanes;
    return make_expr({.op = op, .dtype = args[0]->dtype, .lanes = lanes, .args = args});
  }
  match_operands(op, args);
  if (Expr folded = fold_identity(op, args)) return folded;
  const DType operand = args.back()->dtype;
  const DType dtype = is_comparison(op) ? DType::Bool : operand;
  if (std::ranges::all_of(args, [](const Expr& arg) { return arg->op == Op::Const; })) {
    Scalar values[3];
    std::ranges::transform(args, values, [](const Expr& arg) { return arg->value; });
    return {dtype, evaluate(op, operand, values)};
  }
  const int lanes = args.back()->lanes;
  return make_expr({.op = op, .dtype = dtype, .lanes = lanes, .args = std::move(args)});
}

Expr cast(DType dtype, const Expr& e) {
  if (e->dtype == dtype) return e;
  if (is_tiny(e->dtype)) return cast(dtype, from_tiny(e));
  if (is_tiny(dtype)) return to_tiny(dtype, e);
  if (e->op == Op::Const) return {dtype, convert(e->dtype, dtype, e->value)};
  return make_expr({.op = Op::Cast, .dtype = dtype, .lanes = e->lanes, .args = {e}});
}

Expr bitcast(DType dtype, const Expr& e) {
  if (e->dtype == dtype) return e;
  if (e->op == Op::Const && size_of(dtype) == size_of(e->dtype) && e->dtype != DType::Pointer) {
    uint64_t bits = 0;
    write_scalar(e->dtype, &bits, 0, e->value);
    // A constant does not keep the payload of a NaN.
    if (const Scalar value = read_scalar(dtype, &bits, 0); !std::isnan(value.f)) return {dtype, value};
  }
  const int lanes = std::max(e->lanes * size_of(e->dtype) / size_of(dtype), 1);
  return make_expr({.op = Op::Bitcast, .dtype = dtype, .lanes = lanes, .args = {e}});
}

Expr load(const Buffer& buffer, Exprs indices) {
  const int lanes = indices.empty() ? 1 : indices.back()->lanes;
  return make_expr(
      {.op = Op::Load, .dtype = buffer->dtype, .lanes = lanes, .args = std::move(indices), .buffer = buffer});
}

Expr address(const Buffer& buffer, Exprs indices) {
  return make_expr({.op = Op::Address, .dtype = DType::Pointer, .args = std::move(indices), .buffer = buffer});
}

Expr call(const char* service, DType dtype, Exprs args) {
  return make_expr({.op = Op::Call, .dtype = dtype, .args = std::move(args), .text = service});
}

Expr call(std::shared_ptr<const Callee> callee, DType dtype, Exprs args, int lanes) {
  return make_expr({.op = Op::Call,
                    .dtype = dtype,
                    .lanes = lanes,
                    .args = std::move(args),
                    .text = callee->name,
                    .callee = std::move(callee)});
}

Expr view_argument(const Buffer& buffer, Exprs starts, const Exprs& sizes, bool is_writable) {
  Exprs args = {address(buffer, std::move(starts))};
  args.insert(args.end(), sizes.begin(), sizes.end());
  return call(is_writable ? Service::kWritableView : Service::kView, buffer->dtype, args);
}

bool is_view_argument(const Expr& e) {
  return e->op == Op::Call && !e->callee && (e->text == Service::kView || e->text == Service::kWritableView);
}

Expr checked(const Expr& condition, const Expr& value, std::string message, const Exprs& details, ErrorKind kind) {
  if (is_int(condition, 1)) return value;
  Exprs args = {condition, value};
  args.insert(args.end(), details.begin(), details.end());
  return make_expr({.op = Op::Check,
                    .dtype = value->dtype,
                    .lanes = value->lanes,
                    .args = args,
                    .text = std::move(message),
                    .error_kind = kind});
}

Expr ramp(const Expr& base, const Expr& stride, int lanes) {
  return make_expr({.op = Op::Ramp, .dtype = base->dtype, .lanes = lanes, .args = {base, stride}});
}

Expr broadcast(const Expr& e, int lanes) {
  if (e->lanes == lanes) return e;
  return make_expr({.op = Op::Broadcast, .dtype = e->dtype, .lanes = lanes, .args = {e}});
}

Expr two_to_the(const Expr& exponent) { return bitcast(DType::F32, (exponent + 127) << 23); }

Expr shuffle(const Expr& a, const Expr& b, int lanes, const std::function<int(int)>& pick) {
  Exprs args = {a, b};
  for (int lane = 0; lane < lanes; ++lane) args.emplace_back(pick(lane));
  return apply(Op::Shuffle, std::move(args));
}

Expr masked_load(const Buffer& buffer, const Expr& index, const Expr& mask) {
  return make_expr(
      {.op = Op::MaskedLoad, .dtype = buffer->dtype, .lanes = index->lanes, .args = {index, mask}, .buffer = buffer});
}

Buffer make_buffer(std::string name, DType dtype, Exprs shape, const std::vector<int>& order) {
  Exprs strides(shape.size());
  Expr stride = 1;
  for (size_t i = shape.size(); i-- > 0;) {
    const size_t axis = order.empty() ? i : order[i];
    strides[axis] = stride;
    stride = stride * shape[axis];
  }
  return make_strided_buffer(std::move(name), dtype, std::move(shape), std::move(strides));
}

Buffer make_strided_buffer(std::string name, DType dtype, Exprs shape, Exprs strides) {
  return std::make_shared<const BufferNode>(
      BufferNode{std::move(name), dtype, std::move(shape), std::move(strides), next_serial()});
}

std::optional<int64_t> as_int(const Expr& e) {
  if (!e || e->op != Op::Const || is_float(e->dtype)) return std::nullopt;
  return e->value.i;
}

std::optional<std::vector<int64_t>> as_ints(const Exprs& exprs) {
  std::vector<int64_t> numbers;
  for (const Expr& e : exprs) {
    const auto value = as_int(e);
    if (!value) return std::nullopt;
    numbers.push_back(*value);
  }
  return numbers;
}

Exprs to_exprs(const std::vector<int64_t>& numbers) { return {numbers.begin(), numbers.end()}; }

int compare(const Expr& a, const Expr& b) {
  if (a.is(b)) return 0;
  const auto key = [](const ExprNode& n) {
    return std::tuple(n.newest, n.size, n.op, n.dtype, n.lanes, n.args.size(),
                      n.buffer ? n.buffer->serial : pattern_of(n));
  };
  if (const int result = order(key(*a.get()), key(*b.get()))) return result;
  for (size_t i = 0; i < a->args.size(); ++i) {
    if (const int result = compare(a[i], b[i])) return result;
  }
  return order(a->text, b->text);
}

bool same(const Expr& a, const Expr& b) { return a->hash == b->hash && compare(a, b) == 0; }

bool same(const Exprs& a, const Exprs& b) {
  return std::ranges::equal(a, b, [](const Expr& x, const Expr& y) { return same(x, y); });
}

Expr product(const Exprs& factors) {
  Expr result = 1;
  for (const Expr& factor : factors)
    result = is_int(result, 1) && factor->dtype == DType::I64 ? factor : result * factor;
  return result;
}

Expr linearize(const Exprs& indices, const Exprs& shape) {
  Expr position = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) position = position * shape[axis] + indices[axis];
  return position;
}

Exprs delinearize(const Expr& position, const Exprs& shape) {
  Exprs indices(shape.size());
  Expr rest = position;
  for (size_t axis = shape.size(); axis-- > 0;) {
    indices[axis] = axis == 0 ? rest : rest % shape[axis];
    rest = rest / shape[axis];
  }
  return indices;
}

Expr offset_in(const Buffer& buffer, const Exprs& indices) {
  Expr offset = 0;
  for (size_t axis = 0; axis < indices.size(); ++axis) offset = offset + indices[axis] * buffer->strides[axis];
  return offset;
}

}  // namespace treadle
