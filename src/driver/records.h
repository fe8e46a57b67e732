#pragma once

// The file of tuning records, which docs/tuning.md describes.

#include <functional>

#include "schedule/choices.h"

namespace treadle {

/// Tells the user of something that is no reason to stop.
using Note = std::function<void(const std::string&)>;

/// What happened to one kernel with some picks.
struct Record {
  static constexpr const char* kTimed = "timed";
  static constexpr const char* kKept = "kept";  ///< The picks to compile with, from `time` on.
  static constexpr const char* kWrong = "wrong";
  static constexpr const char* kCrashed = "crashed";
  static constexpr const char* kTimeout = "timeout";
  static constexpr const char* kRefused = "refused";

  std::string kernel;  ///< A `Choices::key`.
  Picks picks;
  std::string status;
  std::string name;
  std::string cpu;
  std::string setting;  ///< The threads and the shapes of the sample inputs.
  std::string code;
  std::string detail;
  double ratio = 0;         ///< Its time over that of the usual picks.
  double time = 0;          ///< In seconds since 1970.
  std::vector<Knob> knobs;  ///< Only if these picks lead to others than the usual ones do.
};
using Records = std::vector<Record>;

std::string to_lines(const Records& records);
/// Skips what is damaged or of a later version, with a note. Text that is no such file at all is an `Error`.
Records parse_records(std::string text, const Note& note = {});

Records read_records(const std::string& path, const Note& note);
/// Creates the file if need be. They are on the disk when it returns.
void append_records(const std::string& path, const Records& records);

/// Equal on machines whose timings carry over.
const std::string& this_cpu();

/// The latest kept record of each kernel. Those of this CPU come first, and unless `is_for_this_cpu`, others count too.
std::map<std::string, Record> find_winners(const Records& records, bool is_for_this_cpu);

}  // namespace treadle
