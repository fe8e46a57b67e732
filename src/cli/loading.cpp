#include "cli/loading.h"

#include <algorithm>
#include <charconv>
#include <filesystem>

#include "cli/npy.h"
#include "driver/progress.h"
#include "runtime/arguments.h"
#include "support/error.h"
#include "support/file.h"
#include "support/text.h"
#include "tune/samples.h"

namespace treadle::cli {
namespace {

/// NAME=1,2,3 as the name and the numbers, or else nothing. A name may hold "=" itself.
std::optional<std::pair<std::string, std::vector<int64_t>>> parse_sizes(const std::string& text) {
  const size_t equals = text.rfind('=');
  if (equals == std::string::npos || equals == 0) return std::nullopt;
  std::vector<int64_t> sizes;
  const char* end = text.data() + text.size();
  for (const char* at = text.data() + equals; at != end && at + 1 != end;) {
    const auto result = std::from_chars(at + 1, end, sizes.emplace_back());
    at = result.ptr;
    if (result.ec != std::errc() || sizes.back() < 0 || (at != end && *at != ',')) return std::nullopt;
  }
  return std::pair(text.substr(0, equals), sizes);
}

/// With a compiled model, pins only size the inputs that are made up.
void require_symbolic(const Pins& pins, const Signature& signature) {
  std::set<std::string> names;
  for (const TensorInfo& input : signature.inputs) {
    for (const Dimension& dimension : input.shape) {
      if (dimension.size < 0) names.insert(dimension.name);
    }
  }
  for (const auto& [name, size] : pins.dims) {
    if (!names.contains(name))
      fail("it has no dimension named {}; those that are still symbolic are {}", quote(name),
           names.empty() ? "none" : join(names, quote));
  }
}

bool feeds(const std::string& flag, const std::string& name) { return flag.starts_with(name + "="); }

/// The input that a flag names, and its file. Both may hold "=", so the longest name that fits wins.
std::pair<size_t, std::string> parse_input(const std::string& flag, const std::vector<TensorInfo>& inputs) {
  if (flag.find('=') == std::string::npos) {
    if (inputs.size() == 1) return {0, flag};
    fail("--input {}: the model has {} inputs, so name one, as in NAME={}", flag, inputs.size(), flag);
  }
  std::string name = flag.substr(0, flag.find('='));
  for (const TensorInfo& input : inputs) {
    if (feeds(flag, input.name) && input.name.size() > name.size()) name = input.name;
  }
  return {index_of(inputs, name, "input"), flag.substr(name.size() + 1)};
}

}  // namespace

Pins parse_pins(const Arguments& arguments) {
  Pins pins;
  for (const std::string& flag : arguments.dims) {
    const auto pin = parse_sizes(flag);
    if (!pin || pin->second.size() != 1) fail("--dim: expected NAME=SIZE, but got {}", quote(flag));
    if (!pins.dims.emplace(pin->first, pin->second[0]).second) fail("--dim: {} is given twice", quote(pin->first));
  }
  for (const std::string& flag : arguments.shapes) {
    const auto pin = parse_sizes(flag);
    if (!pin) fail("--shape: expected INPUT=SIZE,SIZE,..., but got {}", quote(flag));
    if (!pins.shapes.insert(*pin).second) fail("--shape: {} is given twice", quote(pin->first));
  }
  return pins;
}

std::string output_path(const Arguments& arguments, const char* extension) {
  if (!arguments.output.empty()) return arguments.output;
  return std::filesystem::path(arguments.model).filename().replace_extension(extension);
}

std::vector<std::string> fed_among(const Arguments& arguments, std::vector<std::string> names) {
  std::erase_if(names, [&](const std::string& name) {
    return std::ranges::none_of(arguments.inputs, [&](const std::string& flag) { return feeds(flag, name); });
  });
  return names;
}

void print_note(const std::string& text) {
  fmt::print(stderr, "{}note: {}\n", isatty(STDERR_FILENO) ? "\r\x1b[K" : "", text);
}

CompileOptions parse_options(const Arguments& arguments) {
  CompileOptions options{
      .target = arguments.target, .padding = arguments.padding, .cuda_homes = arguments.cuda_homes, .note = print_note};
  set_precision(options, arguments.precision, arguments.weights);
  for (const std::string& flag : arguments.state) {
    const size_t equals = flag.find('=');
    if (equals != std::string::npos) {
      options.state.push_back({flag.substr(0, equals), flag.substr(equals + 1)});
    } else if (flag == "auto") {
      options.finds_state = true;
    } else {
      fail("--state: expected auto or INPUT=OUTPUT, but got {}", quote(flag));
    }
  }
  if (!arguments.tuning.empty()) use_records(options, arguments.tuning);
  return options;
}

Image compile_model(const Arguments& arguments, std::vector<std::string> fed_defaults) {
  ProgressLine line;
  CompileOptions options = parse_options(arguments);
  options.progress = std::bind_front(&ProgressLine::update, &line);
  return compile({.path = arguments.model}, {parse_pins(arguments), std::move(fed_defaults)}, options);
}

Image open_model(const Arguments& arguments, bool makes_up_inputs) {
  if (is_image_file(arguments.model) || arguments.model.ends_with(".tdl")) {
    Image image = load_image(arguments.model);
    if (arguments.precision != "float32" || !arguments.weights.empty())
      fail("{}: it is already compiled, so its precision cannot change", arguments.model);
    if (arguments.padding) fail("{}: it is already compiled, so its padding cannot change", arguments.model);
    if (!arguments.state.empty()) fail("{}: it is already compiled, so its state cannot change", arguments.model);
    if (!arguments.tuning.empty()) fail("{}: it is already compiled, so it takes no tuning records", arguments.model);
    const Target wanted = find_target(arguments.target);
    const bool names_cpu = arguments.target.starts_with(wanted.name);
    if (arguments.target != "native" &&
        (wanted.device != image.signature.device || (names_cpu && wanted.name != image.signature.target)))
      fail("{}: it is already compiled, for {}", arguments.model, target_of(image.signature));
    if (!makes_up_inputs && !(arguments.dims.empty() && arguments.shapes.empty()))
      fail("{}: it is already compiled, so its dimensions cannot be pinned", arguments.model);
    at_place(arguments.model, [&] { require_symbolic(parse_pins(arguments), image.signature); });
    return image;
  }
  Image image = compile_model(arguments);
  const std::vector<std::string> fed = fed_among(arguments, image.signature.defaulted_inputs);
  return fed.empty() ? image : compile_model(arguments, fed);
}

Sources sources_of(const Arguments& arguments, Sources of_model, const std::vector<TensorInfo>& inputs) {
  of_model.add(arguments.tuning, "the file of tuning records");
  for (const std::string& flag : arguments.inputs) {
    const auto [index, path] = parse_input(flag, inputs);
    of_model.add(path, "the file of input " + quote(inputs[index].name));
  }
  return of_model;
}

void write_report(const std::string& path, const std::string& text, const Sources& sources, const char* kind,
                  const char* extension) {
  if (!path.ends_with(extension)) fail("{}: the name of {} must end in {}", path, kind, extension);
  sources.require_different_from(path);
  require_replaceable(path, kind, extension);
  write_file(path, {text}, Durability::OnDisk, sources.permissions());
  fmt::print(stderr, "wrote {}\n", path);
}

std::vector<std::optional<Tensor>> read_inputs(const Arguments& arguments, const Signature& signature) {
  std::vector<std::optional<Tensor>> tensors(signature.inputs.size());
  for (const std::string& flag : arguments.inputs) {
    const auto [index, path] = parse_input(flag, signature.inputs);
    if (tensors[index]) fail("input {} is given twice", quote(signature.inputs[index].name));
    const Bytes bytes = map_file(path);
    tensors[index] = at_place(path, [&] { return parse_npy(bytes); });
  }
  return tensors;
}

std::vector<Tensor> read_or_make_up_inputs(const Arguments& arguments, const Signature& signature) {
  return tune::complete_inputs(signature, read_inputs(arguments, signature), parse_pins(arguments),
                               [](const std::string& name) {
                                 print_note(fmt::format("taking dimension {} as 1; choose with --dim", quote(name)));
                                 return 1;
                               });
}

}  // namespace treadle::cli
