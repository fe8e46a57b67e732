#include "driver/tuned.h"

#include <algorithm>

#include "driver/gpu_code.h"
#include "ir/printer.h"
#include "ir/visit.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/text.h"
#include "target/fleet.h"

namespace treadle {
namespace {

std::string short_digest(const std::string& text) { return digest(text).substr(0, 16); }

std::string identity_of(std::span<const StagedKernel> layers, const CompileOptions& options) {
  const Target target = resolve_target(options.target);
  std::string text = fmt::format("{} {} {}", target.name, join(target.extensions), static_cast<int>(options.precision));
  if (target.has_gpu()) text += str(target.device);
  for (const int architecture : target.architectures) text += fmt::format(" sm_{}", architecture);
  for (const StagedKernel& layer : layers) {
    Stmts stages;
    for (const Stage& stage : layer.stages) stages.push_back(nest(stage));
    text += fingerprint(make_kernel("", free_buffers(block(stages)), block(stages)));
  }
  return short_digest(text);
}

}  // namespace

void use_records(CompileOptions& options, const std::string& path) {
  const Records records = read_records(path, options.note);
  const auto is_native = [](const std::string& target) { return target.starts_with("native"); };
  options.winners = find_winners(records, std::ranges::all_of(fleet_of(options.target), is_native));
  const auto other = std::ranges::find(records, Record::kKept, &Record::status);
  if (options.note && options.winners->empty() && other != records.end())
    options.note(
        fmt::format("{}: its records are for the CPU {}, but this is {}", path, quote(other->cpu), quote(this_cpu())));
}

Choices generate_tuned(const CompileOptions& options, std::span<const StagedKernel> layers,
                       const std::function<void(Choices&)>& generate, const std::function<Kernel()>& made) {
  Choices usual;
  generate(usual);
  if (!options.winners || usual.knobs.empty()) return usual;
  const std::string identity = identity_of(layers, options) + "-";
  usual.code = short_digest(fingerprint(made()));
  usual.key = identity + usual.code;
  const auto note_stale = [&](const Record& record) {
    if (options.note && !record.picks.empty())
      options.note(fmt::format("the tuning record of kernel {} is stale, since its code has changed; tune again",
                               quote(record.name)));
  };
  const auto found = options.winners->find(usual.key);
  if (found == options.winners->end()) {
    const auto near = options.winners->lower_bound(identity);
    if (near != options.winners->end() && near->first.starts_with(identity) && !options.watcher)
      note_stale(near->second);
    return usual;
  }
  const Record& winner = found->second;
  if (winner.picks.empty()) return usual;
  Choices tuned{.wanted = winner.picks, .key = usual.key};
  try {
    generate(tuned);
    tuned.code = short_digest(fingerprint(made()));
  } catch (const std::exception&) {
    if (options.watcher) throw;
  }
  // Only the very code that the tuner checked is trusted.
  if (options.watcher || tuned.code == winner.code) return tuned;
  note_stale(winner);
  generate(usual);
  return usual;
}

}  // namespace treadle
