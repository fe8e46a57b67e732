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
  std::vector<int64_t> totals;  ///< The bytes in use up to each level.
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

void check_memory(int64_t held, int64_t more, int64_t limit) {
  if (more >= 0 && more <= limit - held) return;
  fail("out of memory: the call needs at least {} bytes, but its limit is {}", static_cast<uint64_t>(held) + more,
       limit);
}

/// From a clock that is cheap to read.
int64_t coarse_milliseconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return (now.tv_sec * 1000) + (now.tv_nsec / 1'000'000);
}

constexpr int64_t kPollMilliseconds = 100;

}  // namespace

/// The functions of `abi::Table`. No exception may pass through generated code.
struct Services {
  static Context& self(abi::Context* context) { return *static_cast<Context*>(context); }

  static void record(abi::Context* context, const std::exception_ptr& error) {
    const std::scoped_lock lock(self(context).error_mutex_);
    if (!self(context).error_) self(context).error_ = error;
  }

  /// Returns what `work` does, or null if it throws.
  template <class Work>
  static void* guarded(abi::Context* context, Work work) {
    try {
      return work();
    } catch (...) {
      record(context, std::current_exception());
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
    return guarded(context, [&] {
      const int64_t below = stack.depth == 0 ? 0 : stack.totals[stack.depth - 1];
      check_memory(self(context).claimed_ + below, bytes, self(context).call_->memory_limit);
      if (stack.totals.size() <= stack.depth) stack.totals.resize(stack.depth + 1);
      stack.totals[stack.depth] = below + bytes;
      return block_at(stack.levels, stack.depth++, bytes);
    });
  }

  static void release(abi::Context* /*context*/, void* block) {
    ScratchStack& stack = scratch_stack();
    while (stack.levels[--stack.depth].data() != block) {
    }
  }

  static void claim_segment(Context& c, int64_t number, int64_t bytes) {
    if (std::ssize(c.claims_) <= number) c.claims_.resize(number + 1);
    if (bytes <= c.claims_[number]) return;
    c.claim(bytes - c.claims_[number]);
    c.claims_[number] = bytes;
  }

  static void* segment(abi::Context* context, int64_t number, int64_t bytes) {
    return guarded(context, [&] {
      claim_segment(self(context), number, bytes);
      return block_at(self(context).segments_, number, bytes);
    });
  }

  static void* grow(abi::Context* context, int64_t number, int64_t bytes) {
    return guarded(context, [&] {
      claim_segment(self(context), number, bytes);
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
    guarded(context, [&]() -> void* { throw Error(fill_message(message, values)); });
  }

  static void pass_checkpoint(Context& c, int64_t kernel, int64_t flops, int64_t bytes) {
    using Seconds = std::chrono::duration<double>;
    const Call& call = *c.call_;
    if (const int64_t now = call.poll ? coarse_milliseconds() : 0; now > c.next_poll_) {
      // The first checkpoint only starts the clock.
      if (std::exchange(c.next_poll_, now + kPollMilliseconds) != 0) call.poll();
    }
    if (!call.profile && !call.timeout) return;
    const auto now = Context::Clock::now();
    if (call.profile && kernel >= 0) {
      KernelProfile& entry = call.profile->at(kernel);
      entry = {entry.calls + 1, entry.seconds + Seconds(now - c.last_checkpoint_).count(), entry.flops + flops,
               entry.bytes + bytes};
      c.last_checkpoint_ = now;
    }
    if (call.timeout && Seconds(now - c.start_).count() > *call.timeout)
      treadle::fail("the call took longer than its timeout of {} s", *call.timeout);
  }

  static abi::Status checkpoint(abi::Context* context, int64_t kernel, int64_t flops, int64_t bytes) {
    return guarded(context, [&] {
             pass_checkpoint(self(context), kernel, flops, bytes);
             return context;
           }) == nullptr;
  }

  static void* function(abi::Context* context, int64_t number) {
    return self(context).call_->externals->address(number);
  }

  static abi::Status callback(abi::Context* context, int64_t number, const int64_t* words, void* result) {
    return guarded(context, [&] {
             self(context).call_->externals->call_back(number, words, result);
             return context;
           }) == nullptr;
  }

  static constexpr abi::Table kTable = {parallel, threads,    scratch,  release,  segment, output,
                                        fail,     checkpoint, function, callback, grow,    random};
};

Context::Context(std::shared_ptr<ThreadPool> pool) : abi::Context{&Services::kTable}, pool_(std::move(pool)) {}

void Context::run(abi::Entry entry, const void* const* inputs, const int64_t* dims, const void* weights,
                  const Call& call) {
  call_ = &call;
  claimed_ = next_poll_ = 0;
  claims_.clear();
  if (call.profile || call.timeout) start_ = last_checkpoint_ = Clock::now();
  const abi::Status status = with_scratch([&] { return entry(this, inputs, dims, weights); });
  call_ = nullptr;
  if (status != 0) std::rethrow_exception(std::exchange(error_, nullptr));
  // Calls of other shapes may each have left another segment large.
  int64_t held = 0;
  for (const Bytes& segment : segments_) held += segment.size();
  if (held > call.memory_limit) segments_.clear();
}

void Context::claim(int64_t bytes) {
  check_memory(claimed_, bytes, call_->memory_limit);
  claimed_ += bytes;
}

}  // namespace treadle
