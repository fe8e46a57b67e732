#include "runtime/context.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "runtime/scratch.h"
#include "runtime/threads/forks.h"
#include "runtime/threads/simulation.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/text.h"
#include "support/work_split.h"

namespace treadle {
namespace {

/// Frees the scratch that generated code leaves behind when it returns early.
template <class Work>
abi::Status with_scratch(Work work) {
  ScratchStack& stack = ScratchStack::of_this_thread();
  const size_t depth = stack.depth();
  const abi::Status status = work();
  stack.unwind(depth);
  return status;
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

/// `Call::poll` may have to wait for Python's lock.
constexpr int64_t kPollMilliseconds = 50;

/// How many large scratch blocks are kept for each thread.
constexpr size_t kLargeScratchPerThread = 16;

using Seconds = std::chrono::duration<double>;

/// All ones is a NaN, or the index -1.
void poison(void* memory, int64_t bytes) {
  if (bytes > 0) std::memset(memory, 0xFF, bytes);
}

}  // namespace

/// The functions of `abi::Table`. No exception may pass through generated code.
struct Services {
  static Context& self(abi::Context* context) { return *static_cast<Context*>(context); }

  static void record(abi::Context* context, const std::exception_ptr& error) {
    const std::scoped_lock lock(self(context).error_mutex_);
    if (!self(context).error_) self(context).error_ = error;
    self(context).has_failed_ = true;
  }

  /// Returns what `work` does, or null if it throws.
  template <class Work>
  static void* guarded(abi::Context* context, Work work) {
    void* result = nullptr;
    status_of(context, [&] { result = work(); });
    return result;
  }

  template <class Work>
  static abi::Status status_of(abi::Context* context, Work work) {
    try {
      work();
      return 0;
    } catch (...) {
      record(context, std::current_exception());
      return 1;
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
    // Only the calling thread sees Ctrl-C.
    const auto while_waiting = [](void* state) { poll(static_cast<Loop*>(state)->context); };
    Context& c = self(context);
    const bool succeeded = c.simulation_ ? c.simulation_->run(body, &loop, count, grain)
                                         : c.pool_->run(body, &loop, count, grain, while_waiting);
    return succeeded && !c.has_failed_ ? 0 : 1;
  }

  static int64_t threads(abi::Context* context) {
    const Context& c = self(context);
    return c.simulation_ ? c.simulation_->threads() : c.pool_->threads();
  }

  static int64_t count_blocks(abi::Context* context, int64_t split, int64_t items, int64_t largest_block,
                              int64_t tasks_per_block) {
    return treadle::count_blocks(static_cast<Split>(split), {items, largest_block, tasks_per_block}, threads(context));
  }

  static int64_t is_uneven(abi::Context* context, int64_t tasks) { return treadle::is_uneven(tasks, threads(context)); }

  /// A graph would replay the same numbers.
  static void allow_draws(const Context& c) {
    if (c.gpu_) require_uncaptured(c.gpu_->site, "draws random numbers");
  }

  static uint64_t random(abi::Context* context) {
    status_of(context, [&] { allow_draws(self(context)); });
    return random_bits();
  }

  static uint64_t count_draw(abi::Context* context, int64_t number) {
    uint64_t count = 0;
    status_of(context, [&] {
      allow_draws(self(context));
      count = self(context).call_->draws->next(number);
    });
    return count;
  }

  static void* scratch(abi::Context* context, int64_t bytes) {
    Context& c = self(context);
    ScratchStack& stack = ScratchStack::of_this_thread();
    return guarded(context, [&] {
      check_memory(c.claimed_ + stack.bytes_in_use(), bytes, c.call_->memory_limit);
      void* block = stack.push(bytes, *c.large_scratch_);
      if (c.call_->poisons) poison(block, bytes);
      return block;
    });
  }

  static void release(abi::Context* /*context*/, void* block) { ScratchStack::of_this_thread().release(block); }

  static void enlarge(Context& c, Bytes& block, int64_t bytes, bool keeps_data) {
    const Bytes old = keeps_data ? block : Bytes();
    const int64_t size = std::max(bytes, 2 * old.size());
    block = {};
    block = c.gpu_ ? c.gpu_->queue->allocate(size) : Bytes::allocate(size);
    if (!c.gpu_) {
      std::ranges::copy(old.view(), block.data());
    } else if (old.size() > 0) {
      c.gpu_->queue->copy(block.data(), old.data(), old.size(), abi::kOnDevice);
    }
  }

  static void* reserve(Context& c, std::vector<Context::Segment>& segments, int64_t number, int64_t bytes,
                       bool keeps_data) {
    if (std::ssize(segments) <= number) segments.resize(number + 1);
    auto& [block, claim, peak] = segments[number];
    const int64_t kept = keeps_data ? claim : 0;
    if (bytes > claim) {
      c.claim(bytes - claim);
      claim = bytes;
      peak = std::max(peak, bytes);
    }
    if (!block.data() || bytes > block.size()) enlarge(c, block, bytes, keeps_data);
    if (c.call_->poisons && !c.gpu_) poison(block.data() + kept, bytes - kept);
    return block.data();
  }

  static void* segment(abi::Context* context, int64_t number, int64_t bytes) {
    return guarded(context, [&] { return reserve(self(context), self(context).segments_, number, bytes, false); });
  }

  static void* grow(abi::Context* context, int64_t number, int64_t bytes) {
    return guarded(context, [&] { return reserve(self(context), self(context).segments_, number, bytes, true); });
  }

  static void* device_scratch(abi::Context* context, int64_t number, int64_t bytes) {
    return guarded(context,
                   [&] { return reserve(self(context), self(context).device_scratch_, number, bytes, false); });
  }

  static void* device_weights(abi::Context* context) { return self(context).gpu_->program->for_code; }

  static abi::Status launch(abi::Context* context, int64_t kernel, int64_t blocks, const int64_t* arguments) {
    return status_of(context, [&] {
      const GpuContext& gpu = *self(context).gpu_;
      if (blocks > abi::kMostBlocks) {
        treadle::fail("kernel {} needs {} blocks, but a launch has at most {}", gpu.program->kernels[kernel].name,
                      blocks, abi::kMostBlocks);
      }
      if (blocks > 0) gpu.queue->launch(kernel, blocks, arguments);
    });
  }

  static abi::Status copy(abi::Context* context, void* to, const void* from, int64_t bytes, int64_t direction) {
    return status_of(context, [&] {
      if (bytes > 0) self(context).gpu_->queue->copy(to, from, bytes, static_cast<abi::Direction>(direction));
    });
  }

  static abi::Status clear(abi::Context* context, void* to, int64_t bytes) {
    return status_of(context, [&] {
      if (bytes > 0) self(context).gpu_->queue->clear(to, bytes);
    });
  }

  static void* output(abi::Context* context, int64_t number, const int64_t* shape) {
    const Context& c = self(context);
    return guarded(context, [&] {
      const std::span<char> memory = c.call_->output(number, shape);
      if (c.call_->poisons && !c.gpu_) poison(memory.data(), std::ssize(memory));
      return memory.data();
    });
  }

  static void fail_as(abi::Context* context, const char* message, const int64_t* values, int64_t kind) {
    status_of(context, [&] { throw Error(fill_message(message, values), static_cast<ErrorKind>(kind)); });
  }

  static void fail(abi::Context* context, const char* message, const int64_t* values) {
    fail_as(context, message, values, static_cast<int64_t>(ErrorKind::General));
  }

  static void pass_checkpoint(Context& c, int64_t kernel, int64_t flops, int64_t bytes) {
    const Call& call = *c.call_;
    if (c.gpu_ && (call.profile || call.timeout)) c.gpu_->queue->submit(true);
    if (call.profile && kernel >= 0) {
      const auto now = Context::Clock::now();
      KernelProfile& entry = call.profile->at(kernel);
      entry = {entry.calls + 1, entry.seconds + Seconds(now - c.last_checkpoint_).count(), entry.flops + flops,
               entry.bytes + bytes};
      c.last_checkpoint_ = now;
    }
    if (c.simulation_ && kernel >= 0) c.simulation_->end_kernel(kernel);
    c.check_interrupts();
  }

  static abi::Status checkpoint(abi::Context* context, int64_t kernel, int64_t flops, int64_t bytes) {
    return status_of(context, [&] { pass_checkpoint(self(context), kernel, flops, bytes); });
  }

  static abi::Status poll(abi::Context* context) {
    if (self(context).has_failed_.load(std::memory_order_relaxed)) return 1;
    return status_of(context, [&] { self(context).check_interrupts(); });
  }

  static void* function(abi::Context* context, int64_t number) {
    return self(context).call_->externals->address(number);
  }

  static abi::Status callback(abi::Context* context, int64_t number, const int64_t* words, void* result) {
    return status_of(context, [&] { self(context).call_->externals->call_back(number, words, result); });
  }

  static constexpr abi::Table kTable = {parallel,   threads,    scratch,      release,        segment,        output,
                                        fail,       checkpoint, function,     callback,       grow,           random,
                                        launch,     copy,       clear,        device_scratch, device_weights, poll,
                                        count_draw, fail_as,    count_blocks, is_uneven};
};

uint64_t DrawCounts::next(int64_t op) {
  const std::scoped_lock lock(fork_safe_mutex(this));
  return counts_[op]++;
}

GpuContext::GpuContext(const Site& where, std::shared_ptr<GpuProgram> loaded, size_t arrays)
    : site(where),
      program(std::move(loaded)),
      queue(program->open(site)),
      recycler(std::make_shared<Recycler>(2 * arrays, std::bind_front(&Queue::allocate, queue.get()))) {}

Context::Context(std::shared_ptr<ThreadPool> pool, std::unique_ptr<GpuContext> gpu)
    : abi::Context{&Services::kTable},
      pool_(std::move(pool)),
      gpu_(std::move(gpu)),
      large_scratch_(std::make_shared<Recycler>(kLargeScratchPerThread * pool_->threads())) {}

void Context::run(abi::Entry entry, const void* const* inputs, const int64_t* dims, const void* weights,
                  const Call& call) {
  const ThreadPool::Caller busy(*pool_);
  simulation_ = Simulation::of_this_thread();
  if (simulation_) simulation_->begin_call();
  call_ = &call;
  claimed_ = call.claimed;
  caller_ = std::this_thread::get_id();
  next_poll_ = 0;
  if (call.profile || call.timeout) start_ = last_checkpoint_ = Clock::now();
  const abi::Status status = with_scratch([&] { return entry(this, inputs, dims, weights); });
  call_ = nullptr;
  if (status != 0 || has_failed_) {
    has_failed_ = false;
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
  // Calls of other shapes may each have left another segment large.
  int64_t held = 0;
  for (std::vector<Segment>* segments : {&segments_, &device_scratch_}) {
    for (Segment& segment : *segments) {
      held += segment.bytes.size();
      segment.claim = 0;
    }
    if (held > call.memory_limit) segments->clear();
  }
  if (++calls_ % kCallsBetweenTrims == 0) trim();
}

void Context::check_interrupts() {
  const Call& call = *call_;
  if (call.is_cancelled && *call.is_cancelled) fail("the call was cancelled");
  if (call.timeout && Seconds(Clock::now() - start_).count() > *call.timeout)
    fail("the call took longer than its timeout of {} s", *call.timeout);
  if (!call.poll || std::this_thread::get_id() != caller_) return;
  // The first check only starts the clock.
  const int64_t now = coarse_milliseconds();
  if (now > next_poll_ && std::exchange(next_poll_, now + kPollMilliseconds) != 0) call.poll();
}

void Context::trim() {
  for (std::vector<Segment>* segments : {&segments_, &device_scratch_}) {
    for (Segment& segment : *segments) {
      if (segment.bytes.size() / 2 > std::exchange(segment.peak, 0)) segment.bytes = {};
    }
  }
  large_scratch_->trim();
  if (gpu_) gpu_->recycler->trim();
}

void Context::claim(int64_t bytes) {
  check_memory(claimed_, bytes, call_->memory_limit);
  claimed_ += bytes;
}

}  // namespace treadle
