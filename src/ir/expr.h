#pragma once

// Expressions of the loop IR. Nodes are immutable and shared, and a variable or buffer is an identity, not a name.

#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "support/dtype.h"
#include "support/error_kind.h"

namespace treadle {

// clang-format off
enum class Op : uint8_t {
  Const, Var,
  Load,        // buffer[indices...]
  Address,     // &buffer[indices...]
  Call,        // Of a user's `Callee`, or else of a `Service` by name.
  Check,       // (condition, value, details...): the value, or an error whose message is the node's text.
  Cast, Bitcast,
  Neg, Not, Abs, PopCount, TrailingZeros,
  Sqrt, Floor, Ceil, Round, Exp, Log, Tanh, Erf,
  Expm1, Log1p, Erfc, LogGamma, Sinh, Cosh, Asinh, Acosh, Atanh, Asin, Acos, Atan, Tan, Sin, Cos,
  Add, Sub, Mul,                       // Integers wrap.
  Div, Mod,                            // Integers round down, with x / 0 = 0 and x % 0 = x. Mod is for integers only.
  TruncDiv, TruncMod,                  // As above, but rounding toward zero. TruncMod of floats is C's fmod.
  Pow, Atan2, Min, Max,                // Min and Max return NaN if either operand is one.
  And, Or, Xor, Shl, Shr,              // Shift counts are taken modulo the width.
  Eq, Ne, Lt, Le,
  Fma,
  Dot,         // (sum, a, b): a dot-product instruction on the parts of two 32-bit words. See ir/dot.h.
  Select,      // (condition, a, b): may evaluate both.
  If,          // (condition, a, b): evaluates only the chosen one.
  // Vectors, which only lowering and the generators make.
  Ramp,        // (base, stride)
  Broadcast,
  MaskedLoad,  // (index, mask): zero in the lanes that are off.
  Shuffle,     // (a, b, a constant for each lane): picks among the lanes of a, and then those of b.
  PackBits,    // (bools): a uint64 with a bit for each lane, the first lowest.
  Compress,    // (vector, uint64): the lanes whose bits are set, moved to the front. The rest are unspecified.
  ReduceAdd, ReduceMul, ReduceMin, ReduceMax,
};
// clang-format on

/// What may be assumed about an int64 variable.
enum class Sort : uint8_t {
  Size,   ///< A dimension: from 0 to `kMaxSize`.
  Index,  ///< Derived from sizes, so arithmetic on it does not overflow.
  Data,   ///< Anything.
};

struct ExprNode;
struct BufferNode;
using Buffer = std::shared_ptr<const BufferNode>;

class Expr {
 public:
  Expr() = default;
  explicit Expr(std::shared_ptr<const ExprNode> node) : node_(std::move(node)) {}
  /// A literal: int64, float64 or bool. Beside an operand of another type it takes that type.
  template <std::integral T>
  Expr(T value) : Expr(std::same_as<T, bool> ? DType::Bool : DType::I64, {.i = static_cast<int64_t>(value)}) {}
  template <std::floating_point T>
  Expr(T value) : Expr(DType::F64, {.f = value}) {}
  Expr(DType dtype, Scalar value);

  const ExprNode* get() const { return node_.get(); }
  const ExprNode* operator->() const { return node_.get(); }
  explicit operator bool() const { return node_ != nullptr; }
  bool is(const Expr& other) const { return node_ == other.node_; }
  inline const Expr& operator[](size_t operand) const;

 private:
  std::shared_ptr<const ExprNode> node_;
};

using Exprs = std::vector<Expr>;

/// A user's function. A call of it is an effect: it is never dropped, repeated or moved.
struct Callee {
  enum class Kind : uint8_t {
    Callback,   ///< The embedding language runs `object`, or with none, whatever it has registered as `name`.
    Native,     ///< The symbol `name` in the shared object `library`.
    Intrinsic,  ///< The LLVM intrinsic `name`, which needs `features` of the CPU.
  };
  Kind kind = Kind::Callback;
  std::string name;
  std::string library;
  std::vector<std::string> features;
  std::shared_ptr<void> object;
  bool returns_value = true;  ///< If not, a call is 0.
};

struct ExprNode {
  Op op = Op::Const;
  DType dtype = DType::I64;
  int lanes = 1;
  Exprs args;
  Scalar value;      ///< Of a Const.
  std::string text;  ///< The name of a Var, a Call or the instruction of a Dot; the message of a Check.
  Buffer buffer;
  std::shared_ptr<const Callee> callee;
  Sort sort = Sort::Data;                     ///< Of a Var.
  ErrorKind error_kind = ErrorKind::General;  ///< Of a Check.

  // Derived when the node is made.
  uint64_t hash = 0;
  uint64_t newest = 0;    ///< The serial number of the most recently made variable in it.
  uint32_t size = 1;      ///< Nodes in the tree, saturating.
  uint32_t depth = 1;     ///< At most `kMaxExpressionDepth`.
  bool may_wrap = false;  ///< Holds data or huge constants, so only the rules of modular arithmetic apply.
  bool has_load = false;
  bool has_check = false;
  bool has_call = false;
};

const Expr& Expr::operator[](size_t operand) const { return node_->args[operand]; }

struct BufferNode {
  std::string name;
  DType dtype = DType::F32;
  Exprs shape;
  Exprs strides;  ///< In elements.
  uint64_t serial = 0;
};

/// The names that a Call may have.
struct Service {
  static constexpr const char* kThreads = "threads";           // () -> int64
  static constexpr const char* kCountBlocks = "count_blocks";  // As `count_blocks` in support/work_split.h.
  static constexpr const char* kIsUneven = "is_uneven";        // (tasks) -> int64: as `is_uneven` there.
  static constexpr const char* kSegment = "segment";           // (number, bytes) -> pointer
  static constexpr const char* kOutput = "output";             // (number, pointer to the shape) -> pointer
  static constexpr const char* kCheckpoint = "checkpoint";     // (kernel, flops, bytes)
  static constexpr const char* kPrefetch = "prefetch";         // (pointer): fetches toward L2, and never faults
  static constexpr const char* kGrow = "grow";      // (number, bytes) -> pointer: a segment that keeps its data
  static constexpr const char* kRandom = "random";  // () -> uint64: new bits in each call
  static constexpr const char* kStream = "stream";  // (pointer, vector): an aligned store past the caches
  // For a host that drives a GPU. Its segments and outputs are then in the GPU's memory.
  static constexpr const char* kLaunch = "launch";                 // (kernel, blocks, pointer to a word per argument)
  static constexpr const char* kCopy = "copy";                     // (to, from, bytes, abi::Direction)
  static constexpr const char* kClear = "clear";                   // (pointer, bytes)
  static constexpr const char* kFetch = "fetch";                   // (pointer) -> the element there
  static constexpr const char* kDeviceScratch = "device_scratch";  // (number, bytes) -> pointer
  static constexpr const char* kDeviceWeights = "device_weights";  // () -> pointer
  // On a GPU. Other blocks see these accesses while they run.
  static constexpr const char* kBarrier = "barrier";  // ()
  static constexpr const char* kTicket = "ticket";    // (pointer to an int32) -> what it held before it grew by 1
  static constexpr const char* kPublish = "publish";  // (pointer, uint64)
  static constexpr const char* kPeek = "peek";        // (pointer) -> uint64
  static constexpr const char* kPause = "pause";      // (nanoseconds): CUDA's thread sleeps for about so long
  // Only as an argument of a `Callee`: (the address of the first element, a size per axis, or -1 to drop the axis).
  static constexpr const char* kView = "view";
  static constexpr const char* kWritableView = "writable_view";
};

/// Completes the derived fields of a node. Nothing is folded or checked.
Expr make_expr(ExprNode node);
/// `e` with other operands, folded as `apply` does.
Expr with_args(const Expr& e, Exprs args);

Expr variable(std::string name, DType dtype = DType::I64, Sort sort = Sort::Index);
/// A variable fit to hold `value`.
Expr variable_for(std::string name, const Expr& value);
/// A number in any dtype.
Expr number(DType dtype, double value);

/// The value that Add, Mul, Min or Max leaves the other operand unchanged by.
Expr identity_of(Op op, DType dtype);

/// An arithmetic, logical or selecting operation. Folds constants and the plainest identities.
Expr apply(Op op, Exprs args);
/// To or from a tiny type it is spelled out in bit operations; see tiny_types.h.
Expr cast(DType dtype, const Expr& e);
/// Of a vector, to elements of another size, it changes the number of lanes.
Expr bitcast(DType dtype, const Expr& e);
/// A float32, from an int32 in the range of its normal exponents.
Expr two_to_the(const Expr& exponent);
Expr load(const Buffer& buffer, Exprs indices);
Expr address(const Buffer& buffer, Exprs indices);
Expr call(const char* service, DType dtype, Exprs args);
Expr call(std::shared_ptr<const Callee> callee, DType dtype, Exprs args, int lanes = 1);
Expr view_argument(const Buffer& buffer, Exprs starts, const Exprs& sizes, bool is_writable);
bool is_view_argument(const Expr& e);
Expr checked(const Expr& condition, const Expr& value, std::string message, const Exprs& details = {},
             ErrorKind kind = ErrorKind::General);
Expr ramp(const Expr& base, const Expr& stride, int lanes);
Expr broadcast(const Expr& e, int lanes);
Expr shuffle(const Expr& a, const Expr& b, int lanes, const std::function<int(int)>& pick);
Expr masked_load(const Buffer& buffer, const Expr& index, const Expr& mask);

/// `order` lists the axes from the outermost in memory to the innermost; empty means row-major.
Buffer make_buffer(std::string name, DType dtype, Exprs shape, const std::vector<int>& order = {});
Buffer make_strided_buffer(std::string name, DType dtype, Exprs shape, Exprs strides);

// clang-format off
inline Expr operator+(const Expr& a, const Expr& b) { return apply(Op::Add, {a, b}); }
inline Expr operator-(const Expr& a, const Expr& b) { return apply(Op::Sub, {a, b}); }
inline Expr operator*(const Expr& a, const Expr& b) { return apply(Op::Mul, {a, b}); }
inline Expr operator/(const Expr& a, const Expr& b) { return apply(Op::Div, {a, b}); }
inline Expr operator%(const Expr& a, const Expr& b) { return apply(Op::Mod, {a, b}); }
inline Expr operator&(const Expr& a, const Expr& b) { return apply(Op::And, {a, b}); }
inline Expr operator|(const Expr& a, const Expr& b) { return apply(Op::Or, {a, b}); }
inline Expr operator<<(const Expr& a, const Expr& b) { return apply(Op::Shl, {a, b}); }
inline Expr operator>>(const Expr& a, const Expr& b) { return apply(Op::Shr, {a, b}); }
inline Expr operator<(const Expr& a, const Expr& b) { return apply(Op::Lt, {a, b}); }
inline Expr operator<=(const Expr& a, const Expr& b) { return apply(Op::Le, {a, b}); }
inline Expr operator>(const Expr& a, const Expr& b) { return b < a; }
inline Expr operator>=(const Expr& a, const Expr& b) { return b <= a; }
inline Expr operator-(const Expr& a) { return apply(Op::Neg, {a}); }
inline Expr operator~(const Expr& a) { return apply(Op::Not, {a}); }
inline Expr eq(const Expr& a, const Expr& b) { return apply(Op::Eq, {a, b}); }
inline Expr ne(const Expr& a, const Expr& b) { return apply(Op::Ne, {a, b}); }
inline Expr min(const Expr& a, const Expr& b) { return apply(Op::Min, {a, b}); }
inline Expr max(const Expr& a, const Expr& b) { return apply(Op::Max, {a, b}); }
inline Expr clamp(const Expr& x, const Expr& low, const Expr& high) { return min(max(x, low), high); }
inline Expr ceil_div(const Expr& a, const Expr& b) { return (a + b - 1) / b; }
inline Expr fma(const Expr& a, const Expr& b, const Expr& c) { return apply(Op::Fma, {a, b, c}); }
inline Expr select(const Expr& c, const Expr& a, const Expr& b) { return apply(Op::Select, {c, a, b}); }
inline Expr if_else(const Expr& c, const Expr& a, const Expr& b) { return apply(Op::If, {c, a, b}); }
// clang-format on

constexpr bool is_comparison(Op op) { return op >= Op::Eq && op <= Op::Le; }

/// The value of an integer or boolean constant.
std::optional<int64_t> as_int(const Expr& e);
std::optional<std::vector<int64_t>> as_ints(const Exprs& exprs);
inline bool is_int(const Expr& e, int64_t value) { return as_int(e) == value; }
Exprs to_exprs(const std::vector<int64_t>& numbers);

/// A structural order that depends only on the order in which variables and buffers were made. Zero means equal.
int compare(const Expr& a, const Expr& b);
bool same(const Expr& a, const Expr& b);
bool same(const Exprs& a, const Exprs& b);

Expr product(const Exprs& factors);
/// The position of an element in a row-major array, and back.
Expr linearize(const Exprs& indices, const Exprs& shape);
Exprs delinearize(const Expr& position, const Exprs& shape);
/// The distance in elements from a buffer's start.
Expr offset_in(const Buffer& buffer, const Exprs& indices);

}  // namespace treadle
