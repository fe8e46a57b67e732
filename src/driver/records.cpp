#include "driver/records.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "support/error.h"
#include "support/file.h"
#include "support/fork_guard.h"
#include "support/text.h"
#include "target/target.h"

namespace treadle {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kVersion = 1;
constexpr std::string_view kFormat = "treadle-tuning";
constexpr std::string_view kOpening = R"({"format":"treadle-tuning")";
constexpr std::pair<const char*, std::string Record::*> kTexts[] = {
    {"status", &Record::status}, {"name", &Record::name},       {"kernel", &Record::kernel}, {"code", &Record::code},
    {"cpu", &Record::cpu},       {"setting", &Record::setting}, {"detail", &Record::detail}};

Json to_json(const Record& record) {
  Json json = {{"format", kFormat},
               {"version", kVersion},
               {"picks", record.picks},
               {"ratio", Json::parse(fmt::format("{:.5g}", std::isfinite(record.ratio) ? record.ratio : 0))}};
  for (const auto& [name, member] : kTexts) {
    if (!(record.*member).empty()) json[name] = record.*member;
  }
  json["time"] = record.time;
  for (const Knob& knob : record.knobs)
    json["knobs"].push_back({{"name", knob.name}, {"options", knob.options}, {"usual", knob.usual}});
  return json;
}

Record from_json(const Json& json) {
  Record record{.picks = json.at("picks").get<Picks>(), .ratio = json.at("ratio"), .time = json.at("time")};
  for (const auto& [name, member] : kTexts) record.*member = json.value(name, "");
  for (const Json& knob : json.value("knobs", Json::array()))
    record.knobs.push_back({knob.at("name"), knob.at("options"), knob.at("usual")});
  return record;
}

/// Joined files may have a torn record or a byte order mark in front of a whole record.
Json parse_line(const std::string& line) {
  const auto within_reason = [](int depth, Json::parse_event_t, const Json&) { return depth < 8; };
  const size_t opening = line.rfind(kOpening);
  return Json::parse(line.substr(std::min(opening == std::string::npos ? line.find('{') : opening, line.size())),
                     within_reason);
}

std::string describe_cpu() {
  // By the names that x86 and AArch64 have for them.
  std::set<std::string> wanted = {"model name", "cpu family", "model", "CPU implementer", "CPU part"};
  std::vector<std::string> parts;
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line);) {
    const size_t colon = line.find(": ");
    if (colon != std::string::npos && wanted.erase(line.substr(0, line.find_last_not_of(" \t", colon - 1) + 1)) > 0)
      parts.push_back(line.substr(colon + 2));
  }
  parts.push_back(find_target("native").name);
  return join(parts, std::identity(), "/");
}

}  // namespace

std::string to_lines(const Records& records) {
  std::string text;
  for (const Record& record : records)
    text += to_json(record).dump(-1, ' ', true, Json::error_handler_t::replace) + "\n";
  return text;
}

Records parse_records(std::string text, const Note& note) {
  // Records are ASCII, so this reads UTF-16 too.
  std::erase_if(text, [](char c) { return c == 0 || (c & 0x80) != 0; });
  const size_t start = text.find_first_not_of(" \t\r\n");
  if (start == std::string::npos) return {};
  if (text.find(kFormat) == std::string::npos &&
      !kOpening.starts_with(text.substr(start, text.find_first_of("\r\n", start) - start)))
    fail("this is not a file of tuning records");
  Records records;
  std::map<std::string, std::vector<size_t>> skipped;
  std::istringstream lines(text);
  size_t number = 0;
  for (std::string line; std::getline(lines, line);) {
    ++number;
    if (line.find_first_not_of(" \t\r") == std::string::npos) continue;
    try {
      const Json json = parse_line(line);
      if (json.at("format") == kFormat && json.at("version") == kVersion) {
        records.push_back(from_json(json));
      } else {
        skipped[fmt::format("not of version {} of the format", kVersion)].push_back(number);
      }
    } catch (const Json::exception&) {
      skipped["damaged"].push_back(number);
    }
  }
  for (const auto& [reason, numbers] : skipped) {
    if (note)
      note(fmt::format("line {} is {}, and is skipped{}", numbers[0], reason,
                       numbers.size() > 1 ? fmt::format(", like {} more", numbers.size() - 1) : ""));
  }
  return records;
}

Records read_records(const std::string& path, const Note& note) {
  const Bytes bytes = read_file(path);
  return at_place(path, [&] {
    return parse_records(std::string(bytes.view()), [&](const std::string& text) {
      if (note) note(path + ": " + text);
    });
  });
}

void append_records(const std::string& path, const Records& records) {
  const Descriptor file(open(path.c_str(), O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666));
  if (file.get() < 0) fail("{}: cannot write: {}", path, errno_text());
  if (records.empty()) return;
  char last = '\n';
  const off_t size = lseek(file.get(), 0, SEEK_END);
  const bool is_torn = size > 0 && pread(file.get(), &last, 1, size - 1) == 1 && last != '\n';
  // One write, so that tuners which share a file do not mix their lines.
  if (!write_all(file.get(), (is_torn ? "\n" : "") + to_lines(records)) ||
      (fdatasync(file.get()) != 0 && errno != EINVAL))
    fail("{}: cannot write: {}", path, errno_text());
}

const std::string& this_cpu() {
  const ForkGuard guard;
  static const std::string described = describe_cpu();
  return described;
}

std::map<std::string, Record> find_winners(const Records& records, bool is_for_this_cpu) {
  const auto rank = [](const Record& record) { return std::pair(record.cpu == this_cpu(), record.time); };
  std::map<std::string, Record> winners;
  for (const Record& record : records) {
    if (record.status != Record::kKept || record.code.empty() || (is_for_this_cpu && record.cpu != this_cpu()))
      continue;
    Record& known = winners.try_emplace(record.kernel, record).first->second;
    if (rank(record) >= rank(known)) known = record;
  }
  return winners;
}

}  // namespace treadle
