#pragma once

// The `treadle` command.

#include <optional>
#include <string>
#include <vector>

namespace treadle::cli {

/// Returns the exit code: 0, 1 if the work failed, or 2 if the command line is wrong.
int main(int argc, const char* const* argv, std::vector<std::string> cuda_homes = {});

/// The flags of all the subcommands, as typed.
struct Arguments {
  std::string model;
  std::string target = "native";
  std::string precision = "float32";
  std::string weights;
  std::optional<std::string> padding;
  std::vector<std::string> state;
  std::vector<std::string> dims;
  std::vector<std::string> shapes;
  std::vector<std::string> inputs;
  std::string output;
  std::string tuning;
  std::optional<double> budget;
  std::optional<int64_t> threads;
  std::optional<int64_t> memory_limit;
  std::optional<double> timeout;
  std::string stage = "graph";
  bool checks = false;
  std::string picture;
  std::string trace;
  bool profile = false;
  std::vector<std::string> cuda_homes;  ///< Not a flag: see `CompileOptions`.
};

void compile_command(const Arguments& arguments);
void run_command(const Arguments& arguments);
void bench_command(const Arguments& arguments);
void compare_command(const Arguments& arguments);
void tune_command(const Arguments& arguments);
void check_command(const Arguments& arguments);
void show_command(const Arguments& arguments);
/// `show --trace`.
void trace_command(const Arguments& arguments);

}  // namespace treadle::cli
