#include <filesystem>

#include "cli/loading.h"
#include "cli/progress.h"
#include "tune/search.h"

namespace treadle::cli {

void tune_command(const Arguments& arguments) {
  const tune::Stopwatch watch;
  const double budget = tune::parse_budget(arguments.budget);
  const std::string path = arguments.output.empty()
                               ? std::filesystem::path(arguments.model).filename().replace_extension(".jsonl").string()
                               : arguments.output;
  const Graph graph = import_onnx({.path = arguments.model}, {parse_pins(arguments), {}});
  Signature names;
  for (const Value& input : graph.inputs) names.inputs.push_back({input.name()});
  tune::Bench bench = at_place(arguments.model, [&] {
    return tune::Bench(graph, parse_options(arguments),
                       {arguments.threads, read_inputs(arguments, names), arguments.timeout});
  });
  tune::Search search(bench, path, budget - watch.seconds(), print_note);
  {
    ProgressLine line;
    tune::Stopwatch since_logged;
    for (Records trial = search.next(); !trial.empty(); trial = search.next()) {
      search.report(trial, bench.run(trial));
      line.update(search.status(), 0, 0);
      if (isatty(STDERR_FILENO) || since_logged.seconds() < budget / 10) continue;
      fmt::print(stderr, "{}\n", search.status());
      since_logged = {};
    }
  }
  fmt::print("{}\nwrote {}; use it with --tuning\n", search.status(), path);
}

}  // namespace treadle::cli
