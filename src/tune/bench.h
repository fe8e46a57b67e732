#pragma once

// Candidates are timed where they will run: inside the whole model, between their real neighbours, on real data and
// with their weights as cold as they will be. One compile tries a candidate for each kernel.

#include "driver/compile.h"
#include "runtime/model.h"
#include "tune/isolation.h"
#include "tune/reference.h"

namespace treadle::tune {

/// All the call sites of one kernel that has knobs.
struct Tunable {
  std::string name;
  Choices usual;
  std::vector<size_t> places;
  double share = 0;  ///< Of the model's time.
};

/// The `status` of a candidate that is to be timed for longer, as a winner.
constexpr const char* kFinalist = "finalist";
/// The `kernel` of a result that is about the whole model.
constexpr const char* kWholeModel = "model";

struct BenchOptions {
  std::optional<int64_t> threads;
  std::vector<std::optional<Tensor>> inputs;  ///< Those that are missing are made up.
  std::optional<double> timeout;              ///< For a trial, in seconds.
  std::function<int()> fork;
};

class Bench {
 public:
  /// Compiles and profiles the model with its usual picks.
  Bench(Graph graph, CompileOptions options, BenchOptions bench);
  Bench(const Bench&) = delete;
  Bench& operator=(const Bench&) = delete;

  const std::map<std::string, Tunable>& tunables() const { return tunables_; }
  int threads() const { return usual_->threads(); }
  /// See `Record::setting`.
  std::string setting() const;
  /// About how long `run` takes.
  double trial_seconds(bool is_final) const;

  /// Checks and times candidates, each for another kernel, in a worker process. If that fails, each gets the failure.
  /// If some are wrong, only those come back. Else the last result is about the whole model.
  Records run(const Records& candidates);

 private:
  std::unique_ptr<Model> load(const Compiled& compiled);
  /// The seconds of each call site.
  std::vector<double> time(const Model& model) const;
  double timing_seconds(bool is_final) const;
  Records measure(Records candidates);

  Graph graph_;
  CompileOptions options_;
  BenchOptions bench_;
  Reference reference_;
  std::unique_ptr<Model> usual_;
  std::vector<Tensor> inputs_;
  std::vector<TensorView> views_;
  std::map<std::string, Tunable> tunables_;
  double compile_seconds_ = 0;
  double call_seconds_ = 0;
};

}  // namespace treadle::tune
