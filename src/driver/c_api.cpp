// The part of the C API that needs the compiler.

#include "runtime/c_api.h"

#include "driver/compile.h"

TreadleModel* treadle_compile(const char* path, const TreadleCompileOptions* options,
                              const TreadleLoadOptions* load_options) {
  using namespace treadle;
  using namespace treadle::c_api;
  return guarded([&] {
    const TreadleCompileOptions chosen = read_options(options);
    const TreadleLoadOptions load = read_options(load_options);
    CompileOptions compiling{chosen.target ? chosen.target : "native"};
    set_precision(compiling, chosen.precision ? chosen.precision : "float32", chosen.weights ? chosen.weights : "");
    if (chosen.tuning && *chosen.tuning) use_records(compiling, chosen.tuning);
    if (chosen.padding && *chosen.padding) compiling.padding = chosen.padding;
    compiling.finds_state = chosen.find_state != 0;
    for (size_t i = 0; i < chosen.state_count; ++i)
      compiling.state.push_back({given(given(chosen.state_inputs, "state_inputs")[i], "an input's name"),
                                 given(given(chosen.state_outputs, "state_outputs")[i], "an output's name")});
    Pins pins;
    for (size_t i = 0; i < chosen.dim_count; ++i)
      pins.dims[given(given(chosen.dim_names, "dim_names")[i], "a dimension's name")] =
          given(chosen.dim_sizes, "dim_sizes")[i];
    return make_model(compile({.path = given(path, "path")}, {pins}, compiling), load);
  });
}
