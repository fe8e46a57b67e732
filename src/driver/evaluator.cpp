#include "driver/evaluator.h"

#include "arith/estimate.h"
#include "arith/long_sums.h"
#include "ir/interpreter.h"
#include "runtime/machine.h"

namespace treadle {
namespace {

/// The interpreter does about this many operations in the 10 ms that it takes to compile a kernel.
constexpr int64_t kWorthCompiling = 200'000;

std::string build(const std::vector<Job>& jobs, const Target& target, std::vector<const void*>& memory) {
  for (const Job& job : jobs) memory.insert(memory.end(), job.memory.begin(), job.memory.end());
  const Buffer pointers = make_buffer("pointers", DType::Pointer, {memory.size()});
  KernelSet kernels;
  Stmts calls;
  int64_t next = 0;
  for (const Job& job : jobs) {
    Exprs args(job.memory.size());
    for (Expr& arg : args) arg = load(pointers, {next++});
    calls.push_back(invoke(kernels.add(job.kernel), args));
  }
  return build_library(kernels.finish(pointers, make_buffer("dims", DType::I64, {0}),
                                      make_buffer("weights", DType::U8, {0}), block(calls)),
                       target);
}

}  // namespace

CompiledJobs::CompiledJobs(const std::vector<Job>& jobs, const Target& target, int threads)
    : library_(build(jobs, target, memory_)), context_(ThreadPool::shared(threads)) {}

void evaluate_jobs(const std::vector<Job>& jobs) {
  int64_t work = 0;
  for (const Job& job : jobs) work += estimate(work_in(job.kernel.body));
  if (work >= kWorthCompiling) {
    CompiledJobs(jobs, find_target("native"), usable_cpus()).run();
    return;
  }
  for (const Job& job : jobs) {
    Interpreter interpreter;
    for (size_t i = 0; i < job.memory.size(); ++i) interpreter.bind(job.kernel.buffers[i], job.memory[i]);
    interpreter.run(cut_long_sums(job.kernel.body));
  }
}

}  // namespace treadle
