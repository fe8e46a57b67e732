#pragma once

#include <map>
#include <string>
#include <vector>

namespace treadle {

/// An option for each knob that is not to have its usual one.
using Picks = std::map<std::string, std::string>;

/// A decision that changes a kernel's speed, and not its meaning.
struct Knob {
  std::string name;
  std::vector<std::string> options;
  std::string usual;

  bool operator==(const Knob&) const = default;
};

/// Answers a generator's or a schedule's questions, and notes them for the tuner. Which come later may depend on the
/// answers.
struct Choices {
  /// The wanted option, if that is one of these, and else the usual one.
  std::string pick_named(const std::string& name, std::vector<std::string> options, const std::string& usual);
  int64_t pick(const std::string& name, const std::vector<int64_t>& options, int64_t usual);
  bool flag(const std::string& name, bool usual) { return pick(name, {0, 1}, usual) != 0; }
  /// `usual` times one of these percentages, and at least 1.
  int64_t scale(const std::string& name, const std::vector<int64_t>& percentages, int64_t usual);

  Picks wanted;
  std::vector<Knob> knobs;
  // Only when compiling with tuning records: what those know the kernel by, and a digest of the code that was made.
  std::string key;
  std::string code;
};

}  // namespace treadle
