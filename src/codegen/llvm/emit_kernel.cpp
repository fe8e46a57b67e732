// Statements, memory and control flow as LLVM functions.

#include <algorithm>
#include <array>
#include <cstddef>
#include <utility>

#include "codegen/llvm/builder.h"
#include "codegen/llvm/polling.h"
#include "codegen/llvm/signs.h"
#include "ir/visit.h"
#include "runtime/abi.h"
#include "support/bytes.h"
#include "support/error.h"

namespace treadle {
namespace {

/// Larger buffers go on the runtime's scratch stack, since the calling thread's own stack may be small.
constexpr int64_t kLargestStackBuffer = 16 << 10;
/// So do those that unrolling adds to a full frame, unless they are small enough to end up in registers.
constexpr int64_t kLargestFrame = 256 << 10;
constexpr int64_t kLargestCell = 256;

/// LLVM searches for the best way to step all the addresses of an innermost loop. With many of them that takes most of
/// its time, and finds nothing better than one index for all. It leaves them alone if it cannot see the counter.
bool has_many_addresses(const Stmt& body, const Expr& var) {
  constexpr int64_t kMost = 14;
  if (has_loop(body)) return false;
  // Measured: a loop that only reads, as that of a product does, runs faster with LLVM's own addresses.
  return std::ranges::count_if(writes_of(body), [&](const Access& write) { return uses(write.indices[0], var); }) >
         kMost;
}

/// Emits one function: a kernel, or the body of a parallel loop.
class FunctionEmitter {
 public:
  FunctionEmitter(const LlvmBuilder& builder, const std::string& name, const Exprs& scalars,
                  const std::vector<Buffer>& buffers, bool buffers_are_disjoint, const LongLoops& long_loops)
      : b_(builder), long_loops_(long_loops), name_(name), buffers_are_disjoint_(buffers_are_disjoint) {
    std::vector<LLVMTypeRef> types = {b_.type(DType::Pointer)};
    for (const Expr& scalar : scalars) types.push_back(b_.type(scalar->dtype, scalar->lanes));
    types.resize(types.size() + buffers.size(), b_.type(DType::Pointer));
    function_ = begin_function(name, types);
    context_ = LLVMGetParam(function_, 0);
    if (!long_loops.empty()) {
      work_left_ = b_.stack_slot(b_.type(DType::I64));
      set_work_left(b_.integer(kWorkBetweenPolls));
    }
    unsigned position = 1;
    for (const Expr& scalar : scalars) names_[scalar->newest] = LLVMGetParam(function_, position++);
    for (const Buffer& buffer : buffers) {
      names_[buffer->serial] = LLVMGetParam(function_, position++);
      if (buffers_are_disjoint) b_.add_attribute(function_, position, "noalias");
    }
  }

  LlvmValue emit_body(const Stmt& body) {
    emit(body);
    return finish();
  }

 private:
  LLVMTypeRef status_type() const { return b_.type(DType::I32); }

  LlvmValue begin_function(const std::string& name, std::vector<LLVMTypeRef> parameters) const {
    LLVMTypeRef type = LLVMFunctionType(status_type(), parameters.data(), parameters.size(), 0);
    LlvmValue function = LLVMAddFunction(b_.module(), name.c_str(), type);
    if (name != abi::kEntryName) LLVMSetVisibility(function, LLVMHiddenVisibility);
    b_.add_attribute(function, LLVMAttributeFunctionIndex, "nounwind");
    // Without these, LLVM splits 512-bit vectors in two on CPUs that it is tuned to prefer 256 bits on.
    LLVMAddTargetDependentFunctionAttr(function, "min-legal-vector-width", "512");
    LLVMAddTargetDependentFunctionAttr(function, "prefer-vector-width", "512");
    b_.move_to(LLVMAppendBasicBlockInContext(b_.context(), function, "entry"));
    return function;
  }

  LlvmValue finish() const {
    LLVMBuildRet(b_, b_.integer(0, DType::I32));
    return function_;
  }

  LlvmValue named(uint64_t serial) const { return names_.at(serial); }

  LlvmValue service(size_t offset, LLVMTypeRef result, LlvmValues args) const {
    LlvmValue table = b_.load(DType::Pointer, 1, context_, nullptr);
    LlvmValue slot = b_.element_pointer(DType::U8, table, b_.integer(static_cast<int64_t>(offset)));
    args.insert(args.begin(), context_);
    return b_.call(result, b_.load(DType::Pointer, 1, slot, nullptr), args);
  }

  /// Returns from the function, after `report`, unless `ok`.
  void require(LlvmValue ok, const std::function<void()>& report = {}) const {
    LLVMBasicBlockRef failed = b_.new_block("failed");
    LLVMBasicBlockRef next = b_.new_block("ok");
    LLVMBuildCondBr(b_, ok, next, failed);
    b_.move_to(failed);
    if (report) report();
    LLVMBuildRet(b_, b_.integer(1, DType::I32));
    b_.move_to(next);
  }

  LlvmValue require_success(LlvmValue status) const {
    require(LLVMBuildIsNull(b_, status, ""));
    return status;
  }

  LlvmValue require_memory(size_t offset, const LlvmValues& args) const {
    LlvmValue pointer = service(offset, b_.type(DType::Pointer), args);
    require(LLVMBuildIsNotNull(b_, pointer, ""));
    return pointer;
  }

  // Polls. The count is volatile, so that it stays in memory and takes no register from the loops.

  LlvmValue work_left() const {
    LlvmValue left = b_.load(DType::I64, 1, work_left_, nullptr);
    LLVMSetVolatile(left, 1);
    return left;
  }

  void set_work_left(LlvmValue left) const { LLVMSetVolatile(LLVMBuildStore(b_, left, work_left_), 1); }

  LlvmValue count_work(LlvmValue work) const {
    LlvmValue left = LLVMBuildSub(b_, work_left(), work, "");
    set_work_left(left);
    return left;
  }

  /// Jumps to `otherwise` if any work is `left`. If none is, it polls, and leaves the builder after that.
  void poll_if_due(LlvmValue left, LLVMBasicBlockRef otherwise) const {
    LLVMBasicBlockRef due = b_.new_block("poll");
    b_.branch_rarely(LLVMBuildICmp(b_, LLVMIntSLE, left, b_.integer(0), ""), due, otherwise);
    b_.move_to(due);
    require_success(service(offsetof(abi::Table, poll), status_type(), {}));
    set_work_left(b_.integer(kWorkBetweenPolls));
  }

  void count_iteration(const LongLoop& loop) const {
    LLVMBasicBlockRef next = b_.new_block("counted");
    poll_if_due(count_work(b_.integer(loop.work)), next);
    LLVMBuildBr(b_, next);
    b_.move_to(next);
  }

  // Expressions.

  LlvmValues emit(std::span<const Expr> exprs) {
    LlvmValues values;
    for (const Expr& e : exprs) values.push_back(emit(e));
    return values;
  }

  LlvmValue emit(const Expr& e) {
    if (e->op == Op::Const) return b_.constant(e->dtype, e->value);
    if (e->op == Op::Var) return named(e->newest);
    if (const auto found = computed_.find(e.get()); found != computed_.end()) return found->second;
    return computed_[e.get()] = compute(e);
  }

  /// For code that may not run: what it computes is of no use afterwards.
  LlvmValue emit_conditionally(const Expr& e) {
    const auto outer = computed_;
    LlvmValue value = emit(e);
    computed_ = outer;
    return value;
  }

  LlvmValue compute(const Expr& e) {
    switch (e->op) {
      case Op::Load: return b_.load(e->dtype, e->lanes, pointer_to(e->buffer, e[0]), nullptr);
      case Op::MaskedLoad: {
        LlvmValue mask = emit(e[1]);
        return b_.load(e->dtype, e->lanes, pointer_to(e->buffer, e[0]), mask);
      }
      case Op::Address: return pointer_to(e->buffer, e[0]);
      case Op::Call: return e->callee ? emit_external_call(e) : emit_call(e, emit(e->args));
      case Op::Check: return emit_check(e);
      case Op::If: return emit_choice(e);
      case Op::Div:
      case Op::Mod:
        if (signs_.is_natural(e)) return emit_natural_division(b_, e->op, emit(e[0]), emit(e[1]));
        [[fallthrough]];
      default: return emit_operation(b_, e, emit(e->args));
    }
  }

  /// One pointer for a scalar or consecutive elements, else a vector of them.
  LlvmValue pointer_to(const Buffer& buffer, const Expr& index) {
    LlvmValue base = named(buffer->serial);
    if (index->op != Op::Ramp) return b_.element_pointer(buffer->dtype, base, emit(index));
    base = b_.element_pointer(buffer->dtype, base, emit(index[0]));
    if (is_int(index[1], 1)) return base;
    return b_.element_pointer(buffer->dtype, base, emit_operation(b_, index, {b_.integer(0), emit(index[1])}));
  }

  LlvmValue emit_call(const Expr& e, const LlvmValues& args) {
    const std::string& name = e->text;
    if (name == Service::kThreads) return service(offsetof(abi::Table, threads), b_.type(DType::I64), args);
    if (name == Service::kCountBlocks) return service(offsetof(abi::Table, count_blocks), b_.type(DType::I64), args);
    if (name == Service::kIsUneven) return service(offsetof(abi::Table, is_uneven), b_.type(DType::I64), args);
    if (name == Service::kRandom && args.empty()) return service(offsetof(abi::Table, random), b_.type(DType::U64), {});
    // With a seed, the bits are that plus the count of this call site's earlier runs.
    if (name == Service::kRandom) {
      LlvmValue count = service(offsetof(abi::Table, count_draw), b_.type(DType::U64), {b_.integer(seeded_draws_++)});
      return LLVMBuildAdd(b_, args[0], count, "");
    }
    if (name == Service::kSegment) return require_memory(offsetof(abi::Table, segment), args);
    if (name == Service::kGrow) return require_memory(offsetof(abi::Table, grow), args);
    if (name == Service::kOutput) return require_memory(offsetof(abi::Table, output), args);
    if (name == Service::kCheckpoint)
      return require_success(service(offsetof(abi::Table, checkpoint), status_type(), args));
    if (name == Service::kLaunch) return require_success(service(offsetof(abi::Table, launch), status_type(), args));
    if (name == Service::kCopy) return require_success(service(offsetof(abi::Table, copy), status_type(), args));
    if (name == Service::kClear) return require_success(service(offsetof(abi::Table, clear), status_type(), args));
    if (name == Service::kDeviceScratch) return require_memory(offsetof(abi::Table, device_scratch), args);
    if (name == Service::kDeviceWeights) return require_memory(offsetof(abi::Table, device_weights), args);
    if (name == Service::kFetch) {
      LlvmValue slot = b_.stack_slot(b_.type(DType::I64));
      require_success(service(offsetof(abi::Table, copy), status_type(),
                              {slot, args[0], b_.integer(size_of(e->dtype)), b_.integer(abi::kToHost)}));
      return b_.load(e->dtype, 1, slot, nullptr);
    }
    const auto flag = [&](int value) { return b_.integer(value, DType::I32); };
    if (name == Service::kStream) {
      b_.stream(args[1], args[0], e[1]->lanes * size_of(e[1]->dtype));
      return flag(0);
    }
    if (name != Service::kPrefetch) bug("no service is named {}", name);
    // For reading, into all but the first level, of the data cache.
    b_.intrinsic("llvm.prefetch", {b_.type(DType::Pointer)}, {args[0], flag(0), flag(2), flag(1)});
    return flag(0);
  }

  /// The first argument of a callback or a C function is its number among the model's externals.
  LlvmValue emit_external_call(const Expr& e) {
    const Callee& callee = *e->callee;
    if (callee.kind == Callee::Kind::Callback) return emit_callback(e);
    LlvmValues args;
    for (const Expr& arg : e->args) {
      args.push_back(emit(is_view_argument(arg) ? arg[0] : arg));
      if (callee.kind == Callee::Kind::Native && size_of(arg->dtype) < 4 && !is_view_argument(arg)) {
        args.back() = LLVMBuildIntCast2(b_, args.back(), b_.type(DType::I32, arg->lanes), is_signed(arg->dtype), "");
      }
    }
    LLVMTypeRef type = callee.returns_value ? b_.type(e->dtype, e->lanes) : LLVMVoidTypeInContext(b_.context());
    LlvmValue result = callee.kind == Callee::Kind::Intrinsic
                           ? b_.call(type, callee.name, args)
                           : b_.call(type, service(offsetof(abi::Table, function), b_.type(DType::Pointer), {args[0]}),
                                     {args.begin() + 1, args.end()});
    return callee.returns_value ? result : b_.constant(e->dtype, {});
  }

  LlvmValue emit_callback(const Expr& e) {
    std::vector<std::pair<DType, LlvmValue>> words;
    const auto add = [&](auto number) { words.emplace_back(DType::I64, b_.integer(static_cast<int64_t>(number))); };
    add(e->callee->returns_value ? e->dtype : DType::Pointer);
    add(e->args.size() - 1);
    for (const Expr& arg : std::span(e->args).subspan(1)) {
      const bool is_view = is_view_argument(arg);
      add(!is_view ? abi::kScalar : arg->text == Service::kView ? abi::kView : abi::kWritableView);
      add(arg->dtype);
      if (is_view) add(arg->args.size() / 2);
      for (const Expr& part : is_view ? arg->args : Exprs{arg}) words.emplace_back(part->dtype, emit(part));
    }
    LlvmValue memory = b_.stack_slot(LLVMArrayType2(b_.type(DType::I64), words.size() + 1));
    const auto word = [&](size_t i) {
      return b_.element_pointer(DType::I64, memory, b_.integer(static_cast<int64_t>(i)));
    };
    for (size_t i = 0; i < words.size(); ++i) b_.store(words[i].first, 1, words[i].second, word(i), nullptr);
    require_success(service(offsetof(abi::Table, callback), status_type(), {emit(e[0]), memory, word(words.size())}));
    return e->callee->returns_value ? b_.load(e->dtype, 1, word(words.size()), nullptr) : b_.constant(e->dtype, {});
  }

  LlvmValue emit_check(const Expr& e) {
    require(emit(e[0]), [&] {
      LlvmValue values = b_.stack_slot(LLVMArrayType2(b_.type(DType::I64), e->args.size()));
      for (size_t i = 2; i < e->args.size(); ++i) {
        LlvmValue value =
            LLVMBuildIntCast2(b_, emit_conditionally(e[i]), b_.type(DType::I64), is_signed(e[i]->dtype), "");
        b_.store(DType::I64, 1, value, b_.element_pointer(DType::I64, values, b_.integer(static_cast<int64_t>(i) - 2)),
                 nullptr);
      }
      service(
          offsetof(abi::Table, fail_as), LLVMVoidTypeInContext(b_.context()),
          {LLVMBuildGlobalString(b_, e->text.c_str(), ""), values, b_.integer(static_cast<int64_t>(e->error_kind))});
    });
    return emit(e[1]);
  }

  /// Runs `arm(0)` or `arm(1)`, and returns the blocks that they end in.
  std::array<LLVMBasicBlockRef, 2> branch(LlvmValue condition, const std::function<void(size_t)>& arm) const {
    std::array<LLVMBasicBlockRef, 2> blocks = {b_.new_block("then"), b_.new_block("else")};
    LLVMBasicBlockRef after = b_.new_block("after");
    LLVMBuildCondBr(b_, condition, blocks[0], blocks[1]);
    for (size_t i = 0; i < 2; ++i) {
      b_.move_to(blocks[i]);
      arm(i);
      blocks[i] = b_.current_block();
      LLVMBuildBr(b_, after);
    }
    b_.move_to(after);
    return blocks;
  }

  LlvmValue emit_choice(const Expr& e) {
    LlvmValue values[2];
    auto blocks = branch(emit(e[0]), [&](size_t arm) { values[arm] = emit_conditionally(e[arm + 1]); });
    LlvmValue phi = LLVMBuildPhi(b_, LLVMTypeOf(values[0]), "");
    LLVMAddIncoming(phi, values, blocks.data(), 2);
    return phi;
  }

  // Statements.

  void emit(const Stmt& s) {
    computed_.clear();
    switch (s->kind) {
      case StmtKind::Block: emit_scope(s->body); break;
      case StmtKind::For:
        signs_.declare(s);
        if (s->loop_kind == LoopKind::Parallel) {
          emit_parallel(s);
        } else {
          emit_loop(s, b_.integer(0), emit(s->args[0]), s->body[0]);
        }
        break;
      case StmtKind::If:
        branch(emit(s->args[0]), [&](size_t arm) { emit_scope(arm < s->body.size() ? Stmts{s->body[arm]} : Stmts{}); });
        break;
      case StmtKind::While: emit_while(s); break;
      case StmtKind::Let:
        names_[s->var->newest] = emit(s->args[0]);
        signs_.declare(s);
        break;
      case StmtKind::Alloc: names_[s->buffer->serial] = allocate(s->buffer); break;
      case StmtKind::View: names_[s->buffer->serial] = emit(s->args[0]); break;
      case StmtKind::Store:
      case StmtKind::MaskedStore: {
        LlvmValue value = emit(s->args[0]);
        LlvmValue mask = s->kind == StmtKind::MaskedStore ? emit(s->args[2]) : nullptr;
        b_.store(s->buffer->dtype, s->args[0]->lanes, value, pointer_to(s->buffer, s->args[1]), mask);
        break;
      }
      case StmtKind::Atomic: emit_atomic(s); break;
      case StmtKind::Evaluate: emit(s->args[0]); break;
      case StmtKind::Invoke: {
        LlvmValues args = emit(s->args);
        args.insert(args.begin(), context_);
        require_success(b_.call(status_type(), s->text, args));
        break;
      }
    }
  }

  /// Compares and swaps until no other thread has come between.
  void emit_atomic(const Stmt& s) {
    const DType dtype = s->buffer->dtype;
    const DType word = size_of(dtype) == 4 ? DType::U32 : DType::U64;
    LlvmValue term = emit(s->args[0]);
    LlvmValue place = pointer_to(s->buffer, s->args[1]);
    LLVMBasicBlockRef attempt = b_.new_block("attempt");
    LLVMBasicBlockRef after = b_.new_block("swapped");
    LLVMBuildBr(b_, attempt);
    b_.move_to(attempt);
    LlvmValue held = b_.load(word, 1, place, nullptr);
    constexpr LLVMAtomicOrdering kRelaxed = LLVMAtomicOrderingMonotonic;
    LLVMSetOrdering(held, kRelaxed);
    const Expr any = variable("any", dtype, Sort::Data);
    LlvmValue next =
        emit_operation(b_, apply(s->op, {any, any}), {LLVMBuildBitCast(b_, held, b_.type(dtype), ""), term});
    LlvmValue outcome =
        LLVMBuildAtomicCmpXchg(b_, place, held, LLVMBuildBitCast(b_, next, b_.type(word), ""), kRelaxed, kRelaxed, 0);
    LLVMBuildCondBr(b_, LLVMBuildExtractValue(b_, outcome, 1, ""), after, attempt);
    b_.move_to(after);
  }

  void emit_scope(const Stmts& stmts) {
    LlvmValue outer = std::exchange(first_scratch_, nullptr);
    for (const Stmt& s : stmts) emit(s);
    if (first_scratch_) service(offsetof(abi::Table, release), LLVMVoidTypeInContext(b_.context()), {first_scratch_});
    first_scratch_ = outer;
  }

  LlvmValue allocate(const Buffer& buffer) {
    const Expr bytes = buffer->shape[0] * size_of(buffer->dtype);
    const int64_t room = std::clamp(kLargestFrame - frame_bytes_, kLargestCell, kLargestStackBuffer);
    if (const auto size = as_int(bytes); size && *size <= room) {
      frame_bytes_ += *size > kLargestCell ? *size : 0;
      return b_.stack_slot(
          LLVMArrayType2(b_.memory_type(buffer->dtype), std::max<int64_t>(*size, 0) / size_of(buffer->dtype)));
    }
    LlvmValue block = require_memory(offsetof(abi::Table, scratch), {emit(bytes)});
    computed_.clear();
    if (!first_scratch_) first_scratch_ = block;
    return block;
  }

  /// Runs iterations [begin, end) of `loop`, with this body.
  void emit_loop(const Stmt& loop, LlvmValue begin, LlvmValue end, const Stmt& body) {
    LLVMBasicBlockRef first = b_.new_block("first");
    LLVMBasicBlockRef after = b_.new_block("done");
    LLVMBuildCondBr(b_, LLVMBuildICmp(b_, LLVMIntSLT, begin, end, ""), first, after);
    b_.move_to(first);
    const auto found = long_loops_.find(loop.get());
    const LongLoop* long_loop = found == long_loops_.end() ? nullptr : &found->second;
    if (long_loop && long_loop->is_innermost) {
      emit_chunks(loop->var, begin, end, body, long_loop->work, after);
    } else {
      emit_iterations(loop->var, begin, end, body, long_loop, after);
    }
    b_.move_to(after);
  }

  /// There is at least one. If `counted` is set, each counts toward the next poll.
  void emit_iterations(const Expr& var, LlvmValue begin, LlvmValue end, const Stmt& body, const LongLoop* counted,
                       LLVMBasicBlockRef after) {
    LlvmValue counter = b_.begin_loop(begin);
    names_[var->newest] = has_many_addresses(body, var) ? b_.opaque(counter) : counter;
    emit_scope({body});
    if (counted) count_iteration(*counted);
    b_.end_loop(counter, LLVMBuildNSWAdd(b_, counter, b_.integer(1), ""), end, after);
  }

  /// A whole chunk makes a poll due. So a loop that turns out to be short runs as one chunk, and leaves by one branch.
  void emit_chunks(const Expr& var, LlvmValue begin, LlvmValue end, const Stmt& body, int64_t work,
                   LLVMBasicBlockRef after) {
    LlvmValue first = b_.begin_loop(begin);
    LlvmValue count =
        b_.intrinsic("llvm.smin", {b_.type(DType::I64)},
                     {LLVMBuildNSWSub(b_, end, first, ""), b_.integer(ceil_divide(kWorkBetweenPolls, work))});
    LlvmValue last = LLVMBuildNSWAdd(b_, first, count, "");
    count_work(LLVMBuildNSWMul(b_, count, b_.integer(work), ""));
    LLVMBasicBlockRef finished = b_.new_block("chunk");
    emit_iterations(var, first, last, body, nullptr, finished);
    b_.move_to(finished);
    poll_if_due(work_left(), after);
    b_.end_loop(first, last, end, after);
  }

  void emit_while(const Stmt& loop) {
    LLVMBasicBlockRef head = b_.new_block("while");
    LLVMBasicBlockRef body = b_.new_block("do");
    LLVMBasicBlockRef after = b_.new_block("done");
    LLVMBuildBr(b_, head);
    b_.move_to(head);
    LlvmValue condition = emit(loop->args[0]);
    LLVMBuildCondBr(b_, condition, body, after);
    b_.move_to(body);
    emit_scope(loop->body);
    count_iteration(long_loops_.at(loop.get()));
    LLVMBuildBr(b_, head);
    b_.move_to(after);
  }

  /// A function that runs iterations [begin, end) of `loop`. It allocates once for all of them where it can.
  LlvmValue outline(const Stmt& loop, const std::string& name, Exprs scalars,
                    const std::vector<Buffer>& buffers) const {
    const Expr begin = variable("begin");
    const Expr end = variable("end");
    scalars.insert(scalars.begin(), {begin, end});
    const bool disjoint = buffers_are_disjoint_ && std::ranges::all_of(buffers, [&](const Buffer& buffer) {
                            LlvmValue pointer = named(buffer->serial);
                            return LLVMIsAArgument(pointer) || LLVMIsAAllocaInst(pointer) || LLVMIsACallInst(pointer);
                          });
    FunctionEmitter inner(b_, name, scalars, buffers, disjoint, long_loops_);
    inner.signs_ = signs_;
    Stmts body = statements_of(loop->body[0]);
    std::erase_if(body, [&](const Stmt& s) {
      const auto is_outer = [&](const Expr& var) { return inner.names_.contains(var->newest); };
      const bool hoists = s->kind == StmtKind::Alloc && !s->buffer->shape[0]->has_load &&
                          std::ranges::all_of(free_variables(s), is_outer);
      if (hoists) inner.emit(s);
      return hoists;
    });
    inner.emit_loop(loop, inner.named(begin->newest), inner.named(end->newest), block(body));
    return inner.finish();
  }

  void emit_parallel(const Stmt& loop) {
    LlvmValue count = emit(loop->args[0]);
    LlvmValue grain = loop->args.size() > 1 ? emit(loop->args[1]) : b_.integer(1);
    const Stmt inside = for_loop({loop->var, 1}, loop->body[0]);
    const Exprs scalars = free_variables(inside);
    const std::vector<Buffer> buffers = free_buffers(inside);
    LlvmValues captured = emit(scalars);
    for (const Buffer& buffer : buffers) captured.push_back(named(buffer->serial));
    std::vector<LLVMTypeRef> types;
    for (LlvmValue value : captured) types.push_back(LLVMTypeOf(value));
    LLVMTypeRef layout = LLVMStructTypeInContext(b_.context(), types.data(), types.size(), 0);

    LLVMBasicBlockRef here = b_.current_block();
    const std::string name = fmt::format("{}.loop{}", name_, parallel_loops_++);
    LlvmValue body = outline(loop, name, scalars, buffers);
    LlvmValue task = begin_function(
        name + ".task", {b_.type(DType::Pointer), b_.type(DType::Pointer), LLVMTypeOf(count), LLVMTypeOf(count)});
    LlvmValues args = {LLVMGetParam(task, 0), LLVMGetParam(task, 2), LLVMGetParam(task, 3)};
    for (unsigned i = 0; i < types.size(); ++i) {
      args.push_back(LLVMBuildLoad2(b_, types[i], LLVMBuildStructGEP2(b_, layout, LLVMGetParam(task, 1), i, ""), ""));
    }
    LLVMBuildRet(b_, b_.call(status_type(), body, args));

    b_.move_to(here);
    LlvmValue closure = b_.stack_slot(layout);
    for (unsigned i = 0; i < types.size(); ++i)
      LLVMBuildStore(b_, captured[i], LLVMBuildStructGEP2(b_, layout, closure, i, ""));
    require_success(service(offsetof(abi::Table, parallel), status_type(), {task, closure, count, grain}));
  }

  const LlvmBuilder& b_;
  const LongLoops& long_loops_;
  Signs signs_;
  std::string name_;
  bool buffers_are_disjoint_;
  LlvmValue function_ = nullptr;
  LlvmValue context_ = nullptr;
  LlvmValue first_scratch_ = nullptr;  ///< The first scratch block of the innermost scope.
  LlvmValue work_left_ = nullptr;      ///< Until the next poll.
  int parallel_loops_ = 0;
  int seeded_draws_ = 0;
  int64_t frame_bytes_ = 0;
  std::unordered_map<uint64_t, LlvmValue> names_;
  std::unordered_map<const ExprNode*, LlvmValue> computed_;  ///< Within the current statement.
};

}  // namespace

void emit_kernel(const LlvmBuilder& b, const Kernel& kernel) {
  const LongLoops long_loops = find_long_loops(kernel.body);
  FunctionEmitter(b, kernel.name, kernel.scalars, kernel.buffers, true, long_loops).emit_body(kernel.body);
}

}  // namespace treadle
