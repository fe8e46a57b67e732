#include "runtime/context.h"

#include <algorithm>
#include <utility>

#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

/// A thread's scratch memory. Each level keeps its block, so a warm thread allocates nothing.
struct ScratchStack {
  std::vector<Bytes> levels;
  size_t depth = 0;
};

ScratchStack& scratch_stack() {
  thread_local ScratchStack stack;
  return stack;
}

/// Frees the scratch that generated code leaves behind when it returns early.
template <class Work>
abi::Status with_scratch(Work work) {
  ScratchStack& stack = scratch_stack();
  const size_t depth = stack.depth;
  const abi::Status status = work();
  stack.depth = depth;
  return status;
}

void* block_at(std::vector<Bytes>& blocks, size_t index, int64_t size) {
  if (blocks.size() <= index) blocks.resize(index + 1);
  if (!blocks[index].data() || blocks[index].size() < size) {
    blocks[index] = {};
    blocks[index] = Bytes::allocate(size);
  }
  return blocks[index].data();
}

}  // namespace

/// The functions of `abi::Table`. No exception may pass through generated code.
struct Services {
  static Context& self(abi::Context* context) { return *static_cast<Context*>(context); }

  static void record(abi::Context* context, const std::string& message) {
    record(context, std::make_exception_ptr(Error(message)));
  }

  static void record(abi::Context* context, const std::exception_ptr& error) {
    const std::scoped_lock lock(self(context).error_mutex_);
    if (!self(context).error_) self(context).error_ = error;
  }

  template <class Allocate>
  static void* guarded(abi::Context* context, Allocate allocate) {
    try {
      return allocate();
    } catch (const std::exception& error) {
      record(context, error.what());
      return nullptr;
    }
  }

  static abi::Status parallel(abi::Context* context, abi::Task task, const void* closure, int64_t count,
                              int64_t grain) {
    struct Loop {
      abi::Context* context;
      abi::Task task;
      const void* closure;
    } loop{context, task, closure};
    const auto body = [](void* state, int64_t begin, int64_t end) {
      const Loop& l = *static_cast<Loop*>(state);
      return with_scratch([&] { return l.task(l.context, l.closure, begin, end); }) == 0;
    };
    return self(context).pool_->run(body, &loop, count, grain) ? 0 : 1;
  }

  static int64_t threads(abi::Context* context) { return self(context).pool_->threads(); }

  static uint64_t random(abi::Context* /*context*/) { return random_bits(); }

  static void* scratch(abi::Context* context, int64_t bytes) {
    ScratchStack& stack = scratch_stack();
    return guarded(context, [&] { return block_at(stack.levels, stack.depth++, bytes); });
  }

  static void release(abi::Context* /*context*/, void* block) {
    ScratchStack& stack = scratch_stack();
    while (stack.levels[--stack.depth].data() != block) {
    }
  }

  static void* segment(abi::Context* context, int64_t number, int64_t bytes) {
    return guarded(context, [&] { return block_at(self(context).segments_, number, bytes); });
  }

  static void* grow(abi::Context* context, int64_t number, int64_t bytes) {
    return guarded(context, [&] {
      std::vector<Bytes>& segments = self(context).segments_;
      const Bytes old = number < std::ssize(segments) ? segments[number] : Bytes();
      if (old.data() && bytes <= old.size()) return static_cast<void*>(old.data());
      void* block = block_at(segments, number, std::max(bytes, 2 * old.size()));
      std::ranges::copy(old.view(), static_cast<char*>(block));
      return block;
    });
  }

  static void* output(abi::Context* context, int64_t number, const int64_t* shape) {
    return guarded(context, [&] { return self(context).call_->output(number, shape); });
  }

  static void fail(abi::Context* context, const char* message, const int64_t* values) {
    record(context, fill_message(message, values));
  }

  static abi::Status checkpoint(abi::Context* context, int64_t kernel, int64_t flops, int64_t bytes) {
    using Seconds = std::chrono::duration<double>;
    Context& c = self(context);
    const Call& call = *c.call_;
    if (!call.profile && !call.timeout) return 0;
    const auto now = Context::Clock::now();
    if (call.profile) {
      KernelProfile& entry = (*call.profile)[kernel];
      entry = {entry.calls + 1, entry.seconds + Seconds(now - c.last_checkpoint_).count(), entry.flops + flops,
               entry.bytes + bytes};
      c.last_checkpoint_ = now;
    }
    if (!call.timeout || Seconds(now - c.start_).count() <= *call.timeout) return 0;
    record(context, fmt::format("the call took longer than its timeout of {} s", *call.timeout));
    return 1;
  }

  static void* function(abi::Context* context, int64_t number) {
    return self(context).call_->externals->address(number);
  }

  static abi::Status callback(abi::Context* context, int64_t number, const int64_t* words, void* result) {
    try {
      self(context).call_->externals->call_back(number, words, result);
      return 0;
    } catch (...) {
      record(context, std::current_exception());
      return 1;
    }
  }

  static constexpr abi::Table kTable = {parallel, threads,    scratch,  release,  segment, output,
                                        fail,     checkpoint, function, callback, grow,    random};
};

Context::Context(std::shared_ptr<ThreadPool> pool) : abi::Context{&Services::kTable}, pool_(std::move(pool)) {}

void Context::run(abi::Entry entry, const void* const* inputs, const int64_t* dims, const void* weights,
                  const Call& call) {
  call_ = &call;
  if (call.profile || call.timeout) start_ = last_checkpoint_ = Clock::now();
  const abi::Status status = with_scratch([&] { return entry(this, inputs, dims, weights); });
  call_ = nullptr;
  if (status != 0) std::rethrow_exception(std::exchange(error_, nullptr));
}

}  // namespace treadle
