#include "cli/cli.h"

#include <treadle/treadle.h>

#include <CLI/CLI.hpp>
#include <csignal>

#include "cli/loading.h"
#include "driver/compile.h"
#include "support/error.h"
#include "target/fleet.h"
#include "tune/search.h"

namespace treadle::cli {
namespace {

constexpr int kFailed = 1;
constexpr int kMisused = 2;

/// An option that may be repeated, with one value each time.
CLI::Option* add_repeated(CLI::App& command, const char* flag, std::vector<std::string>& values, const char* form,
                          const char* help) {
  return command.add_option(flag, values, help)->type_name(form)->allow_extra_args(false);
}

/// Accepts what `parse` does.
template <class Parse>
CLI::Validator parsed_by(Parse parse) {
  return {[=](const std::string& text) -> std::string {
            try {
              parse(text);
              return "";
            } catch (const Error& error) {
              return error.what();
            }
          },
          ""};
}

void add_duration(CLI::App& command, const char* flag, std::optional<double>& seconds, const char* help) {
  const auto parse = [](const std::string& text) { return tune::parse_duration("it", text); };
  command
      .add_option_function<std::string>(
          flag, [parse, &seconds](const std::string& text) { seconds = parse(text); }, help)
      ->type_name("TIME")
      ->check(parsed_by(parse));
}

void add_inputs(CLI::App& command, Arguments& arguments) {
  add_repeated(command, "-i,--input", arguments.inputs, "NAME=FILE", "An input, from a NumPy .npy file");
  command.add_option("--threads", arguments.threads, "How many threads to use (default: one for each usable core)")
      ->type_name("N")
      ->check(CLI::Range(1, 1024));
}

void add_code_options(CLI::App& command, Arguments& arguments) {
  command
      .add_option("--target", arguments.target,
                  "What to generate code for: native, x86-64-v3, x86-64-v4, aarch64-linux, cuda or opencl; or several, "
                  "with commas between them")
      ->check(parsed_by(fleet_of))
      ->capture_default_str();
  command.add_option("--precision", arguments.precision, "What products may round their factors to")
      ->check(CLI::IsMember({"float32", "bfloat16", "int16", "int8"}))
      ->capture_default_str();
  command.add_option("--weights", arguments.weights, "Store the weights of matrix products in 8 or 4 bits")
      ->check(CLI::IsMember({"int8", "int4"}));
  command.add_option("--padding", arguments.padding, "The mask of padded tokens, which are skipped and give zeros")
      ->type_name("INPUT");
}

CLI::App& add_command(CLI::App& app, Arguments& arguments, const char* name, const char* help, bool runs) {
  CLI::App& command = *app.add_subcommand(name, help);
  command.add_option("model", arguments.model, runs ? "An ONNX model, or a compiled one (.tdl)" : "An ONNX model")
      ->type_name("FILE")
      ->required();
  add_repeated(command, "--dim", arguments.dims, "NAME=SIZE", "Pin a symbolic dimension, as in batch=1");
  add_repeated(command, "--shape", arguments.shapes, "INPUT=SHAPE", "Pin an input's shape, as in x=1,3,224,224");
  if (runs) {
    add_inputs(command, arguments);
    command.add_option("--memory-limit", arguments.memory_limit, "The most bytes that a call may allocate")
        ->type_name("BYTES")
        ->check(CLI::Range(int64_t{1}, INT64_MAX).description(""));
  }
  return command;
}

}  // namespace

int main(int argc, const char* const* argv, std::vector<std::string> cuda_homes) {
  // A write past the limit on file sizes should be an error to report, like any other.
  std::signal(SIGXFSZ, SIG_IGN);
  Arguments arguments{.cuda_homes = std::move(cuda_homes)};
  CLI::App app("Compiles ONNX models to fast native code, and runs them.", "treadle");
  app.set_version_flag("--version", std::string("treadle ") + treadle_version());
  app.footer(
      "To run a Python program with Treadle in place of ONNX Runtime: python -m treadle replace-onnxruntime\n\n"
      "Exit codes: 0 on success, 1 if the work failed, 2 if the command line is wrong.");
  app.require_subcommand(0, 1);

  CLI::App& compile = add_command(app, arguments, "compile", "Compile a model to a .tdl file", false);
  compile.add_option("-o,--output", arguments.output, "The file to write (default: the model's name, with .tdl)")
      ->type_name("FILE");
  CLI::App& run = add_command(app, arguments, "run", "Run a model once", true);
  run.add_option("-o,--output", arguments.output,
                 "A folder for the results, one .npy file each (default: print a summary)")
      ->type_name("FOLDER");
  add_duration(run, "--timeout", arguments.timeout, "Stop the call after this long, as in 0.5s");
  CLI::App& bench = add_command(app, arguments, "bench", "Time a model; inputs that are not given are made up", true);
  bench.add_flag("--profile", arguments.profile,
                 "List each kernel's time, share of the machine's limit and source nodes");
  add_duration(bench, "--budget", arguments.budget, "How long to measure (default: 2s)");
  CLI::App& compare =
      add_command(app, arguments, "compare", "Show the error and the speed-up of --precision and --weights", true);
  add_duration(compare, "--budget", arguments.budget, "How long to measure (default: 2s)");
  const CLI::App& check = add_command(app, arguments, "check", "Say whether a model is supported", false);
  CLI::App& show = add_command(app, arguments, "show", "Print or draw a model at one stage, or trace a call", false);
  show.add_option("--stage", arguments.stage, "The stage")
      ->check(CLI::IsMember(std::vector<std::string>(std::begin(kStages), std::end(kStages))))
      ->capture_default_str();
  show.add_flag("--checks", arguments.checks, "Print the run-time checks too");
  CLI::Option* picture = show.add_option("--picture", arguments.picture, "Draw the stage graph or fused in an SVG file")
                             ->type_name("FILE");
  show.add_option("--trace", arguments.trace, "Run the model, and write each kernel's time as a Chrome trace")
      ->type_name("FILE")
      ->excludes(picture, "--stage");
  add_inputs(show, arguments);
  for (CLI::App* command : {&compile, &run, &bench, &show}) {
    add_repeated(*command, "--state", arguments.state, "INPUT=OUTPUT",
                 "An input that keeps an output from call to call, or auto for the usual names");
    command->add_option("--tuning", arguments.tuning, "Compile with the records that `treadle tune` wrote")
        ->type_name("FILE");
  }
  CLI::App& tuning =
      add_command(app, arguments, "tune", "Search for faster kernels; inputs that are not given are made up", false);
  add_inputs(tuning, arguments);
  tuning.add_option("-o,--output", arguments.output, "The records to add to (default: the model's name, with .jsonl)")
      ->type_name("FILE");
  add_duration(tuning, "--budget", arguments.budget, "How long to search, as in 90s or 1h (default: 5m)");
  add_duration(tuning, "--timeout", arguments.timeout, "Drop a candidate whose trial takes longer");
  for (CLI::App* command : {&compile, &run, &bench, &compare, &show, &tuning}) add_code_options(*command, arguments);

  try {
    app.parse(argc, argv);
    if (app.get_subcommands().empty()) {
      std::cerr << app.help();
      return kMisused;
    }
    try {
      parse_pins(arguments);
    } catch (const Error& error) {
      throw CLI::ValidationError(error.what());
    }
    if (compare.parsed() && arguments.precision == "float32" && arguments.weights.empty())
      throw CLI::ValidationError("compare needs --precision or --weights");
    if (!arguments.picture.empty() && arguments.stage != "graph" && arguments.stage != "fused")
      throw CLI::ValidationError("--picture needs the stage graph or fused");
    if (show.parsed() && arguments.trace.empty() && (!arguments.inputs.empty() || arguments.threads))
      throw CLI::ValidationError("show takes --input and --threads only with --trace");
    if (compare.parsed()) compare_command(arguments);
    if (compile.parsed()) compile_command(arguments);
    if (run.parsed()) run_command(arguments);
    if (bench.parsed()) bench_command(arguments);
    if (tuning.parsed()) tune_command(arguments);
    if (check.parsed()) check_command(arguments);
    if (show.parsed()) (arguments.trace.empty() ? show_command : trace_command)(arguments);
    if (std::fflush(stdout) != 0) throw std::runtime_error("cannot write to standard output");
    return 0;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kMisused;
  } catch (const std::exception& error) {
    std::cerr << "treadle: error: " << message_of(error) << '\n';
    return kFailed;
  }
}

}  // namespace treadle::cli
