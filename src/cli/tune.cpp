#include <filesystem>

#include "cli/loading.h"
#include "driver/progress.h"
#include "driver/sources.h"
#include "tune/search.h"

namespace treadle::cli {

void tune_command(const Arguments& arguments) {
  const tune::Stopwatch watch;
  const double budget = arguments.budget.value_or(300);
  const std::string path = output_path(arguments, ".jsonl");
  Graph graph = import_onnx({.path = arguments.model}, {parse_pins(arguments), {}});
  if (const auto fed = fed_among(arguments, graph.defaulted_inputs); !fed.empty())
    graph = import_onnx({.path = arguments.model}, {parse_pins(arguments), fed});
  Signature names;
  for (const Value& input : graph.inputs) names.inputs.push_back({input.name()});
  tune::Bench bench = at_place(arguments.model, [&] {
    return tune::Bench(graph, parse_options(arguments),
                       {arguments.threads, read_inputs(arguments, names), arguments.timeout});
  });
  tune::Search search(bench, path, budget - watch.seconds(), print_note);
  // The search has refused any file that is plainly not records, but data may well look like a blank one.
  const OnnxSource source{.path = arguments.model};
  if (std::filesystem::is_regular_file(arguments.model))
    sources_of(arguments, treadle::sources_of(source, read(source)), names.inputs).require_different_from(path);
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
