#include <algorithm>
#include <utility>

#include "arith/long_sums.h"
#include "ir/syntax.h"
#include "ir/visit.h"
#include "lower/lower.h"
#include "lower/threads.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

bool needs_host(const Stmt& s) { return calls(s, Service::kClear) || has_loop(s, binds_blocks); }

Expr to_word(const Expr& e) { return cast(DType::I64, bitcast(bits_type(e->dtype), e)); }
Expr from_word(DType dtype, const Expr& word) { return bitcast(dtype, cast(bits_type(dtype), word)); }

class Outliner {
 public:
  Outliner(const Kernel& kernel, const Target& target, std::vector<Launch>& launches)
      : name_(kernel.name), target_(target), launches_(launches) {}

  Stmt on_host(const Stmt& scope) {
    return b_.capture([&] {
      if (!needs_host(scope)) return launch(scope);
      Stmts waiting;
      for (const Stmt& s : statements_of(scope)) {
        if (!needs_host(s) && !is_declaration(s)) {
          waiting.push_back(s);
          continue;
        }
        launch(block(std::exchange(waiting, {})));
        write(s);
      }
      launch(block(waiting));
    });
  }

 private:
  void write(const Stmt& s) {
    if (binds_threads(s->loop_kind)) bound_nest(s, binds_threads);
    if (binds_blocks(s->loop_kind)) return launch(s);
    if (s->kind == StmtKind::Block) return b_.add(on_host(s));
    if (s->kind == StmtKind::Alloc) return declare_scratch(s->buffer);
    StmtNode node = *s;
    node.loop_kind = LoopKind::Plain;
    if (s->kind == StmtKind::For) node.args.resize(1);
    for (Expr& arg : node.args) arg = with_fetches(arg);
    for (Stmt& child : node.body) child = on_host(child);
    b_.add(make_stmt(std::move(node)));
  }

  void declare_scratch(const Buffer& buffer) {
    const Expr bytes = max(with_fetches(buffer->shape[0]), 0) * size_of(buffer->dtype);
    b_.add(view(buffer, call(Service::kDeviceScratch, DType::Pointer, {scratch_++, bytes})));
  }

  Buffer scratch(DType dtype, const Expr& count) {
    Buffer buffer = make_buffer("scratch", dtype, {count});
    declare_scratch(buffer);
    return buffer;
  }

  /// Takes the block loops off the body, which gets their variables from the block's number. Returns how many there
  /// are.
  Expr number_blocks(Launch& launch) {
    Stmt& body = launch.kernel.body;
    Stmts nest = binds_blocks(body->loop_kind) ? bound_nest(body, binds_blocks) : Stmts();
    std::ranges::sort(nest, std::greater(), &StmtNode::loop_kind);
    const Exprs outer = free_variables(body);
    Exprs vars;
    Exprs extents;
    for (const Stmt& loop : nest) {
      for (const Expr& var : free_variables(loop->args)) {
        if (std::ranges::count(outer, var.get(), &Expr::get) == 0)
          fail("loop {} is bound to blocks, but its extent depends on {}", quote(loop->var->text), quote(var->text));
      }
      const Expr extent = Facts().simplify(max(loop->args[0], 0));
      vars.push_back(loop->var);
      extents.push_back(extent->has_load ? b_.index("extent", with_fetches(extent)) : extent);
    }
    body = rewrite(body, [](const Stmt& s) { return binds_blocks(s->loop_kind) ? block({s->body[0]}) : s; });
    body = Substitution(vars, delinearize(launch.block, extents))(body);
    return product(extents);
  }

  /// The count of details for each message.
  static std::vector<size_t> find_checks(Launch& launch) {
    std::vector<size_t> details;
    visit_exprs(launch.kernel.body, [&](const Expr& e) {
      if (e->op != Op::Check || std::ranges::count(launch.messages, e->text) > 0) return;
      launch.messages.push_back(e->text);
      details.push_back(e->args.size() - 2);
    });
    return details;
  }

  /// The host waits for a kernel that has checks, so no later one meets what a failed one left.
  void report_failure(const Launch& launch, const std::vector<size_t>& details) {
    const Expr code = b_.let("failed", call(Service::kFetch, DType::I32, {address(launch.failure, {0})}));
    for (size_t i = 0; i < details.size(); ++i) {
      Exprs values;
      for (size_t j = 1; j <= details[i]; ++j) values.push_back(with_fetches(load(launch.failure, {j})));
      b_.add(assertion(ne(code, i + 1), launch.messages[i], values));
    }
  }

  /// Gives the kernel its parameters, and returns the arguments.
  static Exprs bind_parameters(Launch& launch) {
    Kernel& kernel = launch.kernel;
    Exprs arguments;
    Stmts body;
    for (const Expr& var : free_variables(kernel.body)) {
      if (var.is(launch.block) || var.is(launch.thread)) continue;
      arguments.push_back(to_word(var));
      kernel.scalars.push_back(var->dtype == DType::I64 ? var : variable("word", DType::I64, Sort::Data));
      if (var->dtype != DType::I64) body.push_back(let(var, from_word(var->dtype, kernel.scalars.back())));
    }
    body.push_back(kernel.body);
    kernel.body = block(body);
    kernel.buffers = free_buffers(kernel.body);
    std::erase_if(kernel.buffers, [&](const Buffer& b) { return std::ranges::count(launch.shared, b) > 0; });
    if (launch.failure) kernel.buffers.push_back(launch.failure);
    for (const Buffer& buffer : kernel.buffers) arguments.push_back(bitcast(DType::I64, address(buffer, {0})));
    return arguments;
  }

  void launch(const Stmt& code) {
    if (is_empty(code)) return;
    Launch launch{
        {.name = fmt::format("g{}_{}", launches_.size(), name_), .body = code}, variable("block"), variable("thread")};
    std::ranges::replace_if(launch.kernel.name, [](char c) { return !syntax::continues_word(c) || c == '.'; }, '_');
    launch.kernel.name.resize(std::min<size_t>(launch.kernel.name.size(), 48));
    const Expr blocks = number_blocks(launch);
    Facts facts;
    facts.enter({launch.block, blocks});
    launch.most_blocks = Facts().range(blocks).high;
    launch.kernel.body = cut_long_sums(simplify(launch.kernel.body, facts));
    launch.threads = count_threads(launch.kernel.body, target_);
    place_memory(launch, facts, target_,
                 [&](DType dtype, const Expr& count) { return scratch(dtype, blocks * count); });
    launch.kernel.body = simplify(launch.kernel.body, facts);
    stage_vectors(launch);
    launch.kernel = widen_half_floats(launch.kernel);
    // OpenCL allows its own functions up to 16 units in the last place.
    if (target_.device == DeviceKind::OpenCl) launch.kernel = expand_math(launch.kernel);
    insert_barriers(launch);
    if (target_.device == DeviceKind::OpenCl) launch.kernel.body = with_unconditional_barriers(launch.kernel.body);

    const std::vector<size_t> details = find_checks(launch);
    if (!details.empty()) {
      launch.failure = scratch(DType::I64, std::ranges::max(details) + 1);
      b_.add(evaluation(call(Service::kClear, DType::I32, {address(launch.failure, {0}), 8})));
    }
    const Exprs arguments = bind_parameters(launch);
    const Buffer words = b_.alloc("arguments", DType::I64, {arguments.size()});
    for (size_t i = 0; i < arguments.size(); ++i) b_.store(words, {i}, arguments[i]);
    b_.add(evaluation(call(Service::kLaunch, DType::I32, {launches_.size(), blocks, address(words, {0})})));
    if (launch.failure) report_failure(launch, details);
    launches_.push_back(std::move(launch));
  }

  std::string name_;
  const Target& target_;
  std::vector<Launch>& launches_;
  int64_t scratch_ = 0;
  Builder b_;
};

}  // namespace

Expr with_fetches(const Expr& e) {
  return rewrite(e, [](const Expr& part) {
    return part->op == Op::Load ? call(Service::kFetch, part->dtype, {address(part->buffer, part->args)}) : part;
  });
}

Kernel outline_launches(const Kernel& kernel, const Target& target, std::vector<Launch>& launches) {
  const Kernel flat = flatten_buffers(fuse_multiply_adds(kernel));
  return with_body(flat, Outliner(kernel, target, launches).on_host(simplify(flat.body)));
}

}  // namespace treadle
