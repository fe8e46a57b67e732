#pragma once

#include "driver/library.h"
#include "ir/job.h"
#include "runtime/context.h"
#include "runtime/format/library.h"

namespace treadle {

/// Jobs compiled for this machine.
class CompiledJobs {
 public:
  CompiledJobs(const std::vector<Job>& jobs, const Target& target, int threads);
  void run() { context_.run(library_.entry(), memory_.data(), nullptr, nullptr); }

 private:
  std::vector<const void*> memory_;
  Library library_;
  Context context_;
};

/// The `Evaluator`: interprets the jobs if they are small, and else compiles them.
void evaluate_jobs(const std::vector<Job>& jobs);

}  // namespace treadle
