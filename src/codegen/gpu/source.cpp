// Statements, memory and threads as CUDA C++ or OpenCL C.

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "codegen/gpu/gpu.h"
#include "codegen/gpu/operations.h"
#include "codegen/gpu/prelude.h"
#include "ir/syntax.h"
#include "ir/visit.h"
#include "runtime/abi.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

/// A longer expression gets a name, which keeps the text linear in the nodes.
constexpr size_t kLongestInline = 90;

std::string_view memory_type(DType dtype) { return dtype == DType::Bool ? "u8" : c_type(dtype); }

bool has_scan(const Launch& launch) {
  return has_loop(launch.kernel.body, [](LoopKind kind) { return kind == LoopKind::Scanned; });
}

bool contains_barrier(const Stmt& s) { return calls(s, Service::kBarrier); }

/// If a kernel loads what it has stored to a parameter, the parameters that it only reads, and the views of those.
/// NVRTC 13 merges loads of the two kinds, as in `c ? a[i] : b[j]`, into one from the read-only cache, which misses the
/// store. It cannot do that to a load that is spelled out as read-only.
std::unordered_set<Buffer> buffers_to_load_as_read_only(const Kernel& kernel) {
  std::unordered_map<Buffer, Buffer> owners;
  for (const Buffer& buffer : kernel.buffers) owners[buffer] = buffer;
  visit(kernel.body, [&](const Stmt& s) {
    if (s->kind == StmtKind::View && owners.contains(s->args[0]->buffer))
      owners.emplace(s->buffer, owners.at(s->args[0]->buffer));
  });
  std::unordered_set<Buffer> written;
  for (const Access& write : writes_of(kernel.body)) {
    if (owners.contains(write.buffer)) written.insert(owners.at(write.buffer));
  }
  bool reads_back = false;
  std::unordered_set<Buffer> only_read;
  visit_exprs(kernel.body, [&](const Expr& e) {
    if (e->op != Op::Load || !owners.contains(e->buffer)) return;
    if (written.contains(owners.at(e->buffer))) {
      reads_back = true;
    } else {
      only_read.insert(e->buffer);
    }
  });
  if (!reads_back) only_read.clear();
  return only_read;
}

/// How many blocks must fit on a multiprocessor. Unless it is told how few will do, ptxas spills registers to fit more.
/// A scan needs several, to keep memory busy while some wait. With the largest tiles it needs all four that fit.
int fewest_resident_blocks(const Launch& launch) {
  if (!has_scan(launch)) return contains_barrier(launch.kernel.body) ? 1 : 0;
  const auto is_large = [](const Buffer& tile) { return tile->shape[0]->value.i * size_of(tile->dtype) > 28 << 10; };
  return std::ranges::any_of(launch.shared, is_large) ? 4 : 2;
}

class FunctionWriter {
 public:
  FunctionWriter(const Launch& launch, DeviceKind dialect)
      : launch_(launch), dialect_(dialect), read_only_(buffers_to_load_as_read_only(launch.kernel)) {}

  std::string run() {
    const Kernel& kernel = launch_.kernel;
    std::unordered_set<Buffer> written = {launch_.failure};
    const bool has_barrier = contains_barrier(kernel.body);
    for (const Access& write : writes_of(kernel.body)) written.insert(write.buffer);
    visit_exprs(kernel.body, [&](const Expr& e) {
      if (e->op == Op::Address) written.insert(e->buffer);
    });
    std::vector<std::string> parameters;
    for (const Expr& scalar : kernel.scalars)
      parameters.push_back("i64 " + (values_[scalar->newest] = {fresh(scalar->text)}).text);
    for (const Buffer& buffer : kernel.buffers) {
      const bool is_written = written.contains(buffer);
      const std::string declared =
          fmt::format("{}{}, {}", is_written ? "" : "const ", memory_type(buffer->dtype), declare(buffer, "GLOBAL "));
      // A compiler may move accesses through a restricted pointer past a barrier.
      parameters.push_back(fmt::format("BUFFER({}, {})", declared, is_written && has_barrier ? "" : "RESTRICT"));
      line("OPEN({});", declared);
    }
    for (const Buffer& buffer : launch_.shared)
      line("SHARED({} {}[{}]);", memory_type(buffer->dtype), declare(buffer, "LOCAL "), buffer->shape[0]->value.i);
    line("const i32 block = BLOCK, thread = THREAD;");
    values_[launch_.block->newest] = {"block", true};
    values_[launch_.thread->newest] = {"thread", true};
    facts_.bound(launch_.block, 0, std::clamp<int64_t>(launch_.most_blocks, 1, abi::kMostBlocks) - 1);
    facts_.bound(launch_.thread, 0, launch_.thread_count() - 1);
    write_all(kernel.body);
    return fmt::format("\nKERNEL({}, {}) {}({}) {{\n{}}}\n", launch_.thread_count(), fewest_resident_blocks(launch_),
                       kernel.name, join(parameters), text_);
  }

 private:
  struct Memory {
    std::string name;
    std::string_view space;  ///< Empty if it is the thread's own.
  };

  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    text_.append(2 * depth_, ' ');
    text_ += fmt::format(format, std::forward<Args>(args)...) + "\n";
  }

  /// What `body` writes, one level in. Its names and facts end with it.
  std::string capture(const std::function<void()>& body) {
    std::string outer = std::exchange(text_, "");
    const Facts facts = facts_;
    const auto computed = computed_;
    ++depth_;
    body();
    --depth_;
    facts_ = facts;
    computed_ = computed;
    return std::exchange(text_, std::move(outer));
  }

  void braces(const std::string& head, const std::function<void()>& body) {
    line("{}{{", head.empty() ? "" : head + " ");
    const std::string inner = capture(body);
    text_ += inner;
    line("}}");
  }

  std::string fresh(std::string name) {
    name.resize(std::min<size_t>(name.size(), 24));
    std::erase_if(name, [](char c) { return !syntax::continues_word(c) || c == '.' || c == '_'; });
    return fmt::format("v{}_{}", ++names_, name.empty() ? "x" : name);
  }

  const std::string& declare(const Buffer& buffer, std::string_view space) {
    return (memory_[buffer] = {fresh(buffer->name), space}).name;
  }

  CValue define(const std::string& name, DType dtype, const CValue& value) {
    CValue defined{fresh(name), value.is_narrow};
    line("const {} {} = {};", value.is_narrow ? "i32" : c_type(dtype), defined.text, value.text);
    return defined;
  }

  CValue named(DType dtype, const CValue& value) {
    return std::ranges::all_of(value.text, syntax::continues_word) ? value : define("t", dtype, value);
  }

  // Expressions.

  CValue value_of(const Expr& e) {
    if (e->lanes != 1) bug("a GPU kernel has a vector");
    if (e->op == Op::Const) return c_constant(e);
    if (e->op == Op::Var) return values_.at(e->newest);
    if (const auto found = computed_.find(e.get()); found != computed_.end()) return found->second;
    const CValue value = compute(e);
    return computed_[e.get()] =
               value.text.size() > kLongestInline || e->op == Op::Call ? named(e->dtype, value) : value;
  }

  std::string element(const Buffer& buffer, const Expr& index) {
    return fmt::format("{}[{}]", memory_.at(buffer).name, value_of(index).text);
  }

  CValue compute(const Expr& e) {
    switch (e->op) {
      case Op::Load: {
        const std::string place = element(e->buffer, e[0]);
        const std::string value = read_only_.contains(e->buffer) ? "READ_ONLY(" + place + ")" : place;
        return {e->dtype == DType::Bool ? "(" + value + " != 0)" : value};
      }
      case Op::Check: write_check(e); return value_of(e[1]);
      case Op::If: return choose(e);
      case Op::Call: {
        const std::string place = element(e[0]->buffer, e[0][0]);
        if (e->text == Service::kTicket) return {fmt::format("atomic_add((GLOBAL i32*)&{}, 1)", place)};
        if (e->text != Service::kPeek) bug("a GPU cannot call {}", e->text);
        return {"(*(volatile GLOBAL u64*)&" + place + ")"};
      }
      default: break;
    }
    std::vector<CValue> args;
    for (const Expr& arg : e->args) args.push_back(value_of(arg));
    return c_operation(e, std::move(args), facts_, dialect_, std::bind_front(&FunctionWriter::named, this));
  }

  CValue choose(const Expr& e) {
    const std::string condition = value_of(e[0]).text;
    CValue values[2];
    std::string steps[2];
    for (int arm = 0; arm < 2; ++arm) steps[arm] = capture([&] { values[arm] = value_of(e[arm + 1]); });
    const bool is_narrow = values[0].is_narrow && values[1].is_narrow;
    const std::string_view type = is_narrow ? "i32" : c_type(e->dtype);
    if (steps[0].empty() && steps[1].empty())
      return {fmt::format("(({})({} ? {} : {}))", type, condition, values[0].text, values[1].text), is_narrow};
    const std::string result = fresh("chosen");
    line("{} {};", type, result);
    for (int arm = 0; arm < 2; ++arm) {
      braces(arm == 0 ? "if (" + condition + ")" : "else", [&] {
        text_ += steps[arm];
        line("{} = {};", result, values[arm].text);
      });
    }
    return {result, is_narrow};
  }

  /// A thread that fails skips to the end of its thread loops, so that it still meets every barrier.
  void write_check(const Expr& e) {
    braces("if (!" + value_of(e[0]).text + ")", [&] {
      const std::string& failure = memory_.at(launch_.failure).name;
      const auto code = std::ranges::find(launch_.messages, e->text) - launch_.messages.begin() + 1;
      std::vector<std::string> details;
      for (size_t i = 2; i < e->args.size(); ++i) details.push_back(value_of(e[i]).text);
      braces(fmt::format("if (swap32((GLOBAL u32*){}, 0u, {}u) == 0)", failure, code), [&] {
        for (size_t i = 0; i < details.size(); ++i) line("{}[{}] = {};", failure, i + 1, details[i]);
      });
      line("{};", exit_.empty() ? "return" : "goto " + exit_);
    });
  }

  // Statements.

  void write_all(const Stmt& scope) {
    for (const Stmt& s : statements_of(scope)) write(s);
  }

  void write(const Stmt& s) {
    computed_.clear();
    switch (s->kind) {
      case StmtKind::Block: return braces("", [&] { write_all(s); });
      case StmtKind::For:
        if (s->loop_kind == LoopKind::Scanned) return write_scan(s);
        // A load of a whole vector is not spelled out as read-only.
        if (s->loop_kind == LoopKind::Vectorized && read_only_.empty()) return write_vector_copy(s);
        return binds_threads(s->loop_kind) && exit_.empty() ? write_region(s) : write_loop(s);
      case StmtKind::If:
        for (size_t arm = 0; arm < s->body.size(); ++arm) {
          braces(arm == 0 ? "if (" + value_of(s->args[0]).text + ")" : "else", [&] {
            facts_.assume(arm == 0 ? s->args[0] : ~s->args[0]);
            write_all(s->body[arm]);
          });
        }
        return;
      case StmtKind::While:
        return braces("while (true)", [&] {
          line("if (!{}) break;", value_of(s->args[0]).text);
          write_all(s->body[0]);
        });
      case StmtKind::Let:
        values_[s->var->newest] = define(s->var->text, s->var->dtype, value_of(s->args[0]));
        return facts_.define(s->var, s->args[0]);
      case StmtKind::Alloc:
        return line("{} {}[{}];", memory_type(s->buffer->dtype), declare(s->buffer, ""), s->buffer->shape[0]->value.i);
      case StmtKind::View: {
        const Expr& start = s->args[0];
        const std::string place = element(start->buffer, start[0]);
        const std::string_view space = memory_.at(start->buffer).space;
        return line("{0}{1}* {2} = ({0}{1}*)&{3};", space, memory_type(s->buffer->dtype), declare(s->buffer, space),
                    place);
      }
      case StmtKind::Store: {
        const std::string value = value_of(s->args[0]).text;
        return line("{} = {};", element(s->buffer, s->args[1]), value);
      }
      case StmtKind::Atomic: return write_atomic(s);
      case StmtKind::Evaluate: return write_effect(s->args[0]);
      default: bug("a GPU has no code for statements of kind {}", static_cast<int>(s->kind));
    }
  }

  void write_effect(const Expr& e) {
    if (e->op != Op::Call) {
      value_of(e);
    } else if (e->text == Service::kBarrier) {
      line("BARRIER;");
    } else if (e->text == Service::kPause) {
      line("PAUSE({});", value_of(e[0]).text);
    } else {
      const std::string value = value_of(e[1]).text;
      line("*(volatile GLOBAL u64*)&{} = {};", element(e[0]->buffer, e[0][0]), value);
    }
  }

  std::string position_on(int axis) const {
    const auto& threads = launch_.threads;
    if (threads[axis] == launch_.thread_count()) return "thread";
    return fmt::format("(i32)((u32)thread / {} % {})",
                       axis == 0   ? 1
                       : axis == 1 ? threads[0]
                                   : threads[0] * threads[1],
                       threads[axis]);
  }

  /// On an axis that none of its loops is bound to, only the first thread takes part.
  void write_region(const Stmt& outermost) {
    std::array<bool, 3> is_used{};
    bool has_check = false;
    visit(outermost, [&](const Stmt& s) {
      if (binds_threads(s->loop_kind)) is_used[axis_of(s->loop_kind)] = true;
      has_check |= std::ranges::any_of(s->args, [](const Expr& e) { return e->has_check; });
    });
    std::vector<std::string> conditions;
    for (int axis = 0; axis < 3; ++axis) {
      if (!is_used[axis] && launch_.threads[axis] > 1) conditions.push_back(position_on(axis) + " == 0");
    }
    exit_ = fresh("done");
    braces(conditions.empty() ? "" : "if (" + join(conditions, std::identity(), " && ") + ")",
           [&] { write_loop(outermost); });
    if (has_check) line("{}:;", exit_);
    exit_.clear();
  }

  void write_loop(const Stmt& s) {
    const Expr& extent = s->args[0];
    const bool is_shared_out = binds_threads(s->loop_kind);
    const int64_t step = is_shared_out ? launch_.threads[axis_of(s->loop_kind)] : 1;
    const int64_t most = facts_.range(extent).high;
    const std::string first = is_shared_out ? position_on(axis_of(s->loop_kind)) : "0";
    const std::string end = named(DType::I64, value_of(extent)).text;
    const auto body = [&] {
      facts_.enter(loop_of(s));
      write_all(s->body[0]);
    };
    if (is_shared_out && most <= step) {
      const std::string& var = (values_[s->var->newest] = define(s->var->text, DType::I64, {first, true})).text;
      return is_int(extent, step) ? body() : braces(fmt::format("if ({} < {})", var, end), body);
    }
    const CValue& var = values_[s->var->newest] = {fresh(s->var->text), most < INT32_MAX - step};
    if (s->loop_kind == LoopKind::Unrolled) {
      line("#pragma unroll");
    } else if (contains_barrier(s)) {
      // Unrolled, the addresses of all its iterations are computed early, and fill the registers.
      line("#pragma unroll 1");
    }
    braces(fmt::format("for ({0} {1} = {2}; {1} < {3}; {1} += {4})", var.is_narrow ? "i32" : "i64", var.text, first,
                       end, step),
           body);
  }

  /// Callers' arrays and rows of any length may start anywhere, so the address itself says whether a vector is aligned.
  void write_vector_copy(const Stmt& loop) {
    const Stmt copy = statements_of(loop->body[0]).back();
    const Expr& source = copy->args[0];
    const bool loads = memory_.at(copy->buffer).space.empty();
    const Buffer& far = loads ? source->buffer : copy->buffer;
    const std::string& own = memory_.at(loads ? copy->buffer : source->buffer).name;
    const int64_t lanes = loop->args[0]->value.i;
    const int64_t alignment = std::min<int64_t>(lanes * size_of(far->dtype), 16);
    const auto each_lane = [&](const char* there) {
      line("#pragma unroll");
      line("for (i32 i = 0; i < {}; ++i) {}[i] = {}[i];", lanes, loads ? own : there, loads ? there : own);
    };
    braces("", [&] {
      const std::string start = element(far, Substitution(loop->var, 0)(loads ? source[0] : copy->args[1]));
      line("typedef struct ALIGNED({}) {{ {} at[{}]; }} Vector;", alignment, memory_type(far->dtype), lanes);
      line("GLOBAL {}{}* start = &{};", loads ? "const " : "", memory_type(far->dtype), start);
      braces(fmt::format("if (ADDRESS(start) % {} == 0)", alignment), [&] {
        line("{};", loads ? "const Vector whole = *(GLOBAL const Vector*)start" : "Vector whole");
        each_lane("whole.at");
        if (!loads) line("*(GLOBAL Vector*)start = whole;");
      });
      braces("else", [&] { each_lane("start"); });
    });
  }

  /// The loop's first iteration, on arrays of two elements, is the operator.
  void write_scan(const Stmt& loop) {
    if (!is_int(loop->args[0], launch_.thread_count() - 1)) bug("a scan does not span its block");
    std::vector<Buffer> arrays;
    for (const Access& write : writes_of(loop)) arrays.push_back(write.buffer);
    const auto each = [&](const char* pattern, const char* separator) {
      const auto fill = [&](const Buffer& b) {
        return fmt::format(fmt::runtime(pattern), memory_.at(b).name, memory_type(b->dtype));
      };
      return join(arrays, fill, separator);
    };
    braces("", [&] {
      line("struct Item {{ {} }};", each("{1} {0};", " "));
      line("typedef cub::BlockScan<Item, {}, cub::BLOCK_SCAN_WARP_SCANS> Scan;", launch_.thread_count());
      line("__shared__ Scan::TempStorage storage;");
      braces("auto combine = [&](const Item& left, const Item& right)", [&] {
        line("{}", each("{1} {0}[2] = {{left.{0}, right.{0}}};", " "));
        values_[loop->var->newest] = {"0", true};
        facts_.bound(loop->var, 0, 0);
        write_all(loop->body[0]);
        line("return Item{{{}}};", each("{0}[1]", ", "));
      });
      line(";");
      line("Item item{{{}}};", each("{0}[thread]", ", "));
      line("Scan(storage).InclusiveScan(item, item, combine);");
      line("{}", each("{0}[thread] = item.{0};", " "));
    });
  }

  void write_atomic(const Stmt& s) {
    const DType dtype = s->buffer->dtype;
    const std::string_view space = memory_.at(s->buffer).space;
    const CValue term = define("term", dtype, {value_of(s->args[0]).text});
    const std::string place = element(s->buffer, s->args[1]);
    const bool is_native = is_float(dtype) ? dialect_ == DeviceKind::Cuda && s->op == Op::Add : size_of(dtype) == 4;
    if (is_native && !space.empty())
      return line("atomic_{}(&{}, {});", s->op == Op::Add ? "add" : syntax::text_of(s->op), place, term.text);
    if (is_integer(dtype) && s->op == Op::Add && !space.empty()) {
      // Not every device has 64-bit atomics. The halves are added apart, and the carry goes with the second.
      const std::string halves = fmt::format("({}u32*)&{}", space, place);
      const CValue sum =
          define("sum", DType::U32, {fmt::format("atomic_add({0}, (u32){1}) + (u32){1}", halves, term.text)});
      return line("atomic_add({0} + 1, (u32)((u64){1} >> 32) + ({2} < (u32){1}));", halves, term.text, sum.text);
    }
    // With a variable for each operand, the IR spells the operation.
    const DType word = size_of(dtype) == 4 ? DType::U32 : DType::U64;
    const Expr held = variable("held", word, Sort::Data);
    const Expr other = variable("term", dtype, Sort::Data);
    const Expr next = bitcast(word, apply(s->op, {bitcast(dtype, held), other}));
    values_[other->newest] = term;
    if (space.empty())
      return write(store(s->buffer, indices_of(s), apply(s->op, {load(s->buffer, indices_of(s)), other})));
    const std::string& guess = (values_[held->newest] = {fresh("held")}).text;
    braces(fmt::format("for ({} {} = 0, seen;; {} = seen)", c_type(word), guess, guess), [&] {
      line("seen = swap{}(({}{}*)&{}, {}, {});", 8 * size_of(word), space, c_type(word), place, guess,
           value_of(next).text);
      line("if (seen == {}) break;", guess);
    });
  }

  const Launch& launch_;
  DeviceKind dialect_;
  std::unordered_set<Buffer> read_only_;
  std::string text_;
  size_t depth_ = 1;
  int names_ = 0;
  std::string exit_;  ///< The label after the thread loops that are being written.
  Facts facts_;
  std::unordered_map<uint64_t, CValue> values_;
  std::unordered_map<Buffer, Memory> memory_;
  std::unordered_map<const ExprNode*, CValue> computed_;  ///< Within the current statement.
};

}  // namespace

std::string generate_source(std::span<const Launch> launches, DeviceKind dialect) {
  Needs needs;
  std::string functions;
  for (const Launch& launch : launches) {
    visit_exprs(launch.kernel.body, [&](const Expr& e) {
      needs.halves |= e->dtype == DType::F16;
      needs.doubles |= e->dtype == DType::F64;
    });
    needs.cub |= has_scan(launch);
    functions += FunctionWriter(launch, dialect).run();
  }
  return prelude(dialect, needs) + functions;
}

}  // namespace treadle
