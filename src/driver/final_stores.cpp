#include "driver/final_stores.h"

#include <algorithm>

#include "driver/pipeline.h"
#include "passes/final_stores.h"
#include "support/error.h"
#include "target/fleet.h"

namespace treadle {
namespace {

struct Home {
  Schedule* schedule = nullptr;
  Buffer buffer;
};

/// The one scheduled kernel that computes a tensor, if there is one.
std::optional<Home> find_home(Plan& plan, const std::string& tensor) {
  std::vector<Home> homes;
  for_each_step(plan.program, [&](Step& step) {
    KernelStep* kernel = step.kernel();
    if (!kernel) return;
    for (const auto* buffers : {&step.results, &kernel->plain.temporaries}) {
      for (const Buffer& buffer : *buffers) {
        if (buffer->name == tensor) homes.push_back({kernel->schedule ? &*kernel->schedule : nullptr, buffer});
      }
    }
  });
  return homes.size() == 1 && homes[0].schedule ? std::optional(homes[0]) : std::nullopt;
}

}  // namespace

Interface place_final_stores(const Graph& graph, const CompileOptions& options) {
  // Padding and state rewrite tensors before schedules see them.
  const bool may_stay = options.schedule && !options.padding && options.state.empty() && !options.finds_state;
  std::vector<FinalStores> apart;
  std::vector<FinalStores> scheduled;
  (may_stay ? scheduled : apart) = options.final_stores;
  // Only running a schedule tells which kernels it changes, and each new node changes the kernels that it sees.
  while (true) {
    Interface interface{with_final_stores(graph, apart, scheduled)};
    if (scheduled.empty()) return interface;
    CompileOptions for_one = options;
    for_one.target = fleet_of(options.target)[0];
    Plan trial = fused_plan(interface, for_one);
    const auto homeless = std::ranges::partition(
        scheduled, [&](const FinalStores& stores) { return find_home(trial, stores.tensor).has_value(); });
    if (homeless.empty()) {
      interface.scheduled_stores = std::move(scheduled);
      return interface;
    }
    apart.insert(apart.end(), homeless.begin(), homeless.end());
    scheduled.erase(homeless.begin(), homeless.end());
  }
}

Plan add_final_stages(Plan plan, const std::vector<FinalStores>& scheduled) {
  for (const FinalStores& stores : scheduled) {
    at_place(stores.place(), [&] {
      const std::optional<Home> home = find_home(plan, stores.tensor);
      if (!home)
        fail("the schedule changes the tensor's kernel only in some of its runs; it must do so in all or none");
      add_final_stage(*home->schedule, home->buffer, stores);
    });
  }
  return plan;
}

}  // namespace treadle
