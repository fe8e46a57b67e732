#pragma once

// From the command line's flags to a model and its inputs.

#include "cli/cli.h"
#include "driver/compile.h"
#include "runtime/model.h"

namespace treadle::cli {

void print_note(const std::string& text);

/// `--output`, or else the model's name with this extension.
std::string output_path(const Arguments& arguments, const char* extension);
/// Those of the names that `--input` gives a file for.
std::vector<std::string> fed_among(const Arguments& arguments, std::vector<std::string> names);

Pins parse_pins(const Arguments& arguments);
CompileOptions parse_options(const Arguments& arguments);

/// Compiles an ONNX model, with progress on a terminal if that takes a while.
Image compile_model(const Arguments& arguments, std::vector<std::string> fed_defaults = {});

/// Loads a compiled model, or compiles an ONNX one so that it takes every input that the flags give.
Image open_model(const Arguments& arguments, bool makes_up_inputs);

/// All the files that the command reads: the model's own, and those that the flags name.
Sources sources_of(const Arguments& arguments, Sources of_model, const std::vector<TensorInfo>& inputs = {});

/// Writes a file of a `kind` that has this extension, unless that would replace a source or a file of another kind.
void write_report(const std::string& path, const std::string& text, const Sources& sources, const char* kind,
                  const char* extension);

/// An entry for each of the model's inputs: empty unless a flag gives it.
std::vector<std::optional<Tensor>> read_inputs(const Arguments& arguments, const Signature& signature);
/// The same, with made-up values for those that are not given.
std::vector<Tensor> read_or_make_up_inputs(const Arguments& arguments, const Signature& signature);

}  // namespace treadle::cli
