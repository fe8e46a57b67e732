#include "driver/pipeline.h"

#include "driver/evaluator.h"
#include "driver/final_stores.h"
#include "driver/tuned.h"
#include "driver/users_loops.h"
#include "passes/carried.h"
#include "passes/passes.h"
#include "passes/skipping/skipping.h"
#include "runtime/machine.h"
#include "support/error.h"
#include "support/text.h"

namespace treadle {
namespace {

void require_all_scheduled(std::set<std::string> wanted, const std::vector<std::string>& stages) {
  for (const std::string& stage : stages) wanted.erase(stage);
  if (wanted.empty()) return;
  const std::span<const std::string> shown = std::span(stages).first(std::min<size_t>(stages.size(), 30));
  fail("schedule: no kernel computes {}; the computed tensors are {}{}", join(wanted, quote), join(shown, quote),
       shown.size() < stages.size() ? ", ..." : "");
}

Plan with_schedules(Plan plan, const CompileOptions& options) {
  std::vector<std::string> stages;
  plan = apply_schedules(std::move(plan), [&](Schedule& schedule) {
    for (const Stage& stage : schedule.kernel().stages) stages.push_back(stage.name);
    const Schedule plain = schedule;
    const auto generate = [&](Choices& choices) {
      schedule = plain;
      schedule.choices = choices;
      options.schedule(schedule);
      choices = schedule.choices;
    };
    const Choices made = generate_tuned(options, {&plain.kernel(), 1}, generate, [&] { return schedule.build(); });
    schedule.choices = made;
    note_refused_vectors(schedule, options);
  });
  require_all_scheduled(options.scheduled_tensors, stages);
  return plan;
}

Graph optimize(Graph graph, const Target& target, const CompileOptions& options, Remarks& remarks) {
  const int64_t budget = folding_budget(graph);
  if (options.schedule) graph = keep_for_schedules(std::move(graph), options.scheduled_tensors);
  if (!target.has_gpu()) graph = prepare_loops(std::move(graph));
  graph = pick_matrices(std::move(graph));
  graph = find_quantized_products(std::move(graph));
  graph = keep_weights_quantized(std::move(graph));
  graph = refine_log_sums(std::move(graph));
  graph = fold_constants(std::move(graph), budget, evaluate_jobs);
  graph = fold_batch_norms(std::move(graph));
  graph = find_attention(std::move(graph));
  graph = skip_unread_rows(std::move(graph), remarks);
  graph = merge_projections(std::move(graph));
  graph = unmerge_channels(std::move(graph));
  graph = extend_concatenations(std::move(graph));
  // A schedule for all kernels may ask any convolution for the loops over its window.
  const bool schedules_all = options.schedule && options.scheduled_tensors.empty();
  if (!target.has_gpu() && !schedules_all) graph = widen_convolutions(std::move(graph), target.lanes());
  graph = fold_constants(std::move(graph), budget, evaluate_jobs);
  // A matrix that is rounded to a narrower precision no longer has the table's values.
  if (!target.has_gpu() && (options.weight_bits != 0 || options.precision == Precision::Float32))
    graph = tie_embeddings(std::move(graph));
  if (options.weight_bits != 0) {
    graph = quantize_weights(std::move(graph), options.weight_bits, is_integer(options.precision));
    graph = find_quantized_products(std::move(graph));
    graph = keep_weights_quantized(std::move(graph));
    graph = fold_constants(std::move(graph), budget, evaluate_jobs);
  }
  if (!target.has_gpu()) {
    graph = bound_attention(std::move(graph), remarks);
    graph = skip_padding(std::move(graph), remarks);
    graph = skip_idle_experts(std::move(graph), remarks);
    graph = find_segments(std::move(graph), remarks);
    graph = fold_constants(std::move(graph), budget, evaluate_jobs);
  }
  graph = assign_precision(std::move(graph), options.precision);
  return narrow_constants(std::move(graph));
}

}  // namespace

void report(const CompileOptions& options, std::string_view phase) {
  if (options.progress) options.progress(phase, 0, 0);
}

Plan fused_plan(const Interface& interface, const CompileOptions& options) {
  const Target target = find_target(options.target);
  if (target.has_gpu() && options.precision != Precision::Float32)
    fail("a GPU has no kernels for any precision but float32");

  report(options, "folding constants");
  Remarks remarks;
  const Graph graph = optimize(interface.graph, target, options, remarks);

  report(options, "fusing");
  Plan plan = fuse(graph, static_cast<bool>(options.schedule));
  plan.remarks = std::move(remarks);
  if (options.schedule) plan = with_schedules(std::move(plan), options);
  plan = add_final_stages(std::move(plan), interface.scheduled_stores);
  if (!target.has_gpu()) {
    plan = update_in_place(std::move(plan), interface.carried);
    plan = fuse_tiles(std::move(plan), target);
  }
  std::ranges::copy(remarks_on_state(interface, plan), std::back_inserter(plan.remarks));
  return plan;
}

Plan complete(Plan plan, const Target& target, const CompileOptions& options) {
  Selection selection{target, std::bind_front(generate_tuned, std::cref(options)), options.passes.empty()};
  // Tuning records may lead to notes, which only the compiling thread gives.
  const int threads = options.winners ? 1 : usable_cpus();
  selection.for_each = [&](size_t count, const std::function<void(size_t)>& job) {
    for_each_in_parallel(count, threads, "generating kernels", options.progress, job);
  };
  plan = select_kernels(std::move(plan), selection);
  if (!target.has_gpu()) plan = share_packed_weights(std::move(plan), target);
  plan = run_user_passes(std::move(plan), options.passes, target);
  plan = place_on_devices(std::move(plan), target);
  plan = plan_weights(std::move(plan));
  plan = plan_memory(std::move(plan));
  verify(plan);
  return plan;
}

}  // namespace treadle
