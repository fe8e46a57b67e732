// treadle._runtime: loads and runs compiled models.

#include <malloc.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "dlpack.h"
#include "runtime/model.h"
#include "runtime/state.h"
#include "runtime/threads/simulation.h"
#include "shared.h"
#include "support/error.h"
#include "support/file.h"
#include "support/hash.h"
#include "support/text.h"

namespace treadle::python {
namespace {

nb::tuple to_tuple(const std::vector<Dimension>& dimensions) {
  nb::list shape;
  for (const Dimension& d : dimensions) shape.append(d.size >= 0 ? nb::object(nb::int_(d.size)) : to_python(d.name));
  return nb::tuple(shape);
}

nb::list describe(const std::vector<TensorInfo>& tensors) {
  nb::list list;
  for (const TensorInfo& tensor : tensors)
    list.append(nb::make_tuple(to_python(tensor.name), to_python(str(tensor.dtype)), to_tuple(tensor.shape),
                               to_tuple(tensor.sparse_shape)));
  return list;
}

nb::list to_list(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(to_python(text));
  return list;
}

nb::bytes to_bytes(const Image& image) {
  const ImageBytes bytes(image);
  nb::bytes all(nullptr, bytes.size());
  char* end = PyBytes_AsString(all.ptr());
  for (const std::string_view part : bytes.parts()) end = std::ranges::copy(part, end).out;
  return all;
}

/// A model and one of its states. It is called as a model is.
struct Started {
  const Model& model;
  State state;
};

struct Callable {
  const Model& model;
  State* state;
};

Callable callable(const Model& model) {
  model.require_stateless("call what its start() returns");
  return {model, nullptr};
}

Callable callable(Started& started) { return {started.model, &started.state}; }

/// The arrays of one call, kept alive while it runs.
class Arguments {
 public:
  Arguments(const Signature& signature, const nb::list& arrays, const nb::list& out) {
    for (nb::handle array : arrays) inputs.push_back(hold(array, signature.inputs.at(inputs.size()), false));
    for (nb::handle array : out) {
      options.out.push_back(
          array.is_none() ? std::nullopt : std::optional(hold(array, signature.outputs.at(options.out.size()), true)));
    }
  }

  std::vector<Tensor> run(const Model& model) const {
    const nb::gil_scoped_release unlocked;
    return model.run(inputs, options);
  }

  std::vector<TensorView> inputs;
  RunOptions options{.poll = check_signals};

 private:
  TensorView hold(nb::handle array, const TensorInfo& info, bool is_output) {
    try {
      if (PyCapsule_CheckExact(array.ptr())) return view_of_capsule(array);
      return held_.emplace_back(borrow(array, is_output)).view;
    } catch (const Error& error) {
      fail("{} {}: {}", is_output ? "output" : "input", quote(info.name), error.what());
    }
  }

  std::vector<Borrowed> held_;
};

/// Lets another thread end a call.
struct Cancellation {
  std::atomic<bool> is_set = false;
};

template <class Self>
nb::list run(Self& self, const nb::list& inputs, const nb::list& out, std::optional<double> timeout, uintptr_t stream,
             const Cancellation* cancellation, nb::handle allocate) {
  const auto [model, state] = callable(self);
  Arguments arguments(model.signature(), inputs, out);
  arguments.options.state = state;
  arguments.options.timeout = timeout;
  arguments.options.stream = std::bit_cast<void*>(stream);
  if (cancellation) arguments.options.is_cancelled = &cancellation->is_set;
  if (!allocate.is_none()) {
    arguments.options.allocate = [allocate](size_t output, const std::vector<int64_t>& shape) {
      const nb::gil_scoped_acquire locked;
      return std::bit_cast<void*>(nb::cast<uintptr_t>(allocate(output, shape)));
    };
  }
  nb::list results;
  for (Tensor& tensor : arguments.run(model))
    results.append(!tensor.bytes.data()     ? nb::none()
                   : tensor.device.is_gpu() ? nb::cast(std::move(tensor))
                                            : to_python(tensor));
  return results;
}

/// The dtype of a buffer in the machine's byte order, by its format in Python's buffer protocol.
std::optional<DType> plain_dtype(const Py_buffer& buffer) {
  constexpr std::string_view kLetters = "?bhilBHILefd";
  using enum DType;
  constexpr DType kTypes[] = {Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64};
  const std::string_view format = buffer.format;
  const size_t found = format.size() == 1 ? kLetters.find(format[0]) : std::string_view::npos;
  return found == std::string_view::npos ? std::nullopt : std::optional(kTypes[found]);
}

/// The short way for the usual call: a contiguous NumPy array for each input. For anything else it returns None.
template <class Self>
nb::object call(Self& self, const nb::tuple& arrays) {
  const auto [model, state] = callable(self);
  static const nb::handle kArrayType = nb::object(nb::module_::import_("numpy").attr("ndarray")).release();
  if (arrays.size() != model.signature().inputs.size()) return nb::none();
  std::vector<TensorView> inputs;
  for (nb::handle array : arrays) {
    Py_buffer buffer;
    if (!array.type().is(kArrayType)) return nb::none();
    if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) != 0) {
      PyErr_Clear();
      return nb::none();
    }
    const auto dtype = plain_dtype(buffer);
    if (dtype) inputs.push_back({*dtype, {buffer.shape, buffer.shape + buffer.ndim}, {}, buffer.buf});
    // The tuple keeps the array, and so its memory, alive.
    PyBuffer_Release(&buffer);
    if (!dtype) return nb::none();
  }
  const std::vector<Tensor> results = [&] {
    const nb::gil_scoped_release unlocked;
    return model.run(inputs, {.poll = check_signals, .state = state});
  }();
  if (results.size() == 1) return to_python(results[0]);
  nb::list all;
  for (const Tensor& result : results) all.append(to_python(result));
  return nb::tuple(all);
}

nb::list profile(const Model& model, const nb::list& inputs) {
  Arguments arguments(model.signature(), inputs, nb::list());
  std::vector<KernelProfile> entries;
  arguments.options.profile = &entries;
  arguments.run(model);
  nb::list rows;
  for (size_t i = 0; i < entries.size(); ++i) {
    const KernelInfo& kernel = model.signature().kernels[i];
    if (entries[i].calls == 0) continue;
    rows.append(nb::make_tuple(kernel.name, nb::tuple(to_list(kernel.nodes)), entries[i].seconds, entries[i].flops,
                               entries[i].bytes,
                               to_python(str(kernel.is_on_gpu ? model.signature().device : DeviceKind::Cpu))));
  }
  return rows;
}

/// Runs `calls`, which calls only this model. Gives each kernel's name, its seconds on one thread and on the simulated
/// ones, and the count of its parallel loops.
nb::list simulate(const Model& model, int threads, const nb::callable& calls) {
  Simulation simulation(std::clamp(threads, 1, kMostThreads));
  calls();
  nb::list rows;
  for (const auto& [number, kernel] : simulation.kernels()) {
    rows.append(nb::make_tuple(model.signature().kernels.at(number).name, kernel.seconds, kernel.seconds - kernel.saved,
                               kernel.loops));
  }
  return rows;
}

/// Whether a function's `result`, which was read as `scalar`, keeps its value in these bits, but for rounding.
bool fits(nb::handle result, Scalar scalar, DType dtype, uint64_t bits) {
  const Scalar stored = read_scalar(dtype, &bits, 0);
  if (is_float(dtype)) return std::isfinite(stored.f) == std::isfinite(scalar.f);
  return dtype == DType::Bool || is_tiny(dtype) || to_python(dtype, stored).equal(nb::int_(result));
}

/// Nothing unless `value` is one of NumPy's scalars, or an array with no dimensions, of this very dtype of floats.
std::optional<uint64_t> bits_of_numpy_scalar(nb::handle value, DType dtype) {
  if (!is_float(dtype) || PyFloat_Check(value.ptr()) || !nb::hasattr(value, "tobytes") ||
      !nb::getattr(value, "ndim", nb::none()).equal(nb::int_(0)) ||
      nb::str(nb::getattr(value, "dtype", nb::none())).c_str() != str(dtype))
    return std::nullopt;
  uint64_t bits = 0;
  const auto bytes = nb::cast<nb::bytes>(value.attr("tobytes")());
  std::memcpy(&bits, bytes.c_str(), std::min(bytes.size(), sizeof bits));
  return bits;
}

/// Arrays are copies, so the function may keep them. What it changes in a writable one is copied back.
///
/// A Python float would change the bits of a narrower NaN, so those go both ways as NumPy's scalars.
uint64_t call_back(nb::handle function, std::span<const CallbackArgument> arguments, DType result) {
  std::vector<Tensor> copies;
  for (const CallbackArgument& argument : arguments) copies.push_back(copy_to_tensor(argument.view));
  const nb::gil_scoped_acquire locked;
  nb::list values;
  for (size_t i = 0; i < copies.size(); ++i) {
    const Tensor& copy = copies[i];
    const bool is_narrow_nan =
        arguments[i].is_scalar && is_float(copy.dtype) && copy.dtype != DType::F64 && std::isnan(copy.get(0).f);
    values.append(arguments[i].is_scalar && !is_narrow_nan ? to_python(copy.dtype, copy.get(0))
                                                           : nb::make_tuple(to_python(copy), to_python(str(copy.dtype)),
                                                                            arguments[i].is_writable, is_narrow_nan));
  }
  const nb::object returned = function(values);
  for (size_t i = 0; i < copies.size(); ++i) {
    if (arguments[i].is_writable) copy_to_view(copies[i], arguments[i].view);
  }
  if (result == DType::Pointer || returned.is_none()) return 0;
  uint64_t bits = 0;
  if (const auto exact = bits_of_numpy_scalar(returned, result)) return *exact;
  try {
    const Scalar scalar = scalar_from_python(returned, result);
    write_scalar(result, &bits, 0, scalar);
    if (fits(returned, scalar, result, bits)) return bits;
  } catch (const nb::python_error&) {
    fail("a function that the model called returned {}, but the call is for a number of dtype {}",
         nb::repr(returned).c_str(), str(result));
  }
  fail("a function that the model called returned {}, which does not fit the call's dtype {}",
       nb::repr(returned).c_str(), str(result));
}

/// The Python object that owns the model keeps `functions` alive, where the garbage collector can see them.
void create_model(Model* model, const Image& image, std::optional<int64_t> threads, std::optional<int64_t> memory_limit,
                  const nb::list& functions) {
  std::vector<Callback> callbacks;
  for (nb::handle function : functions)
    callbacks.push_back(function.is_none() ? Callback() : std::bind_front(call_back, function));
  new (model) Model(image, {threads, memory_limit}, std::move(callbacks));
}

/// One checksum of many ranges of memory, each an address and a length, which threads share in blocks. It keeps the
/// GIL, so that no other thread frees the memory.
uint64_t checksum_of_ranges(const std::vector<std::pair<uintptr_t, size_t>>& ranges, int threads) {
  constexpr size_t kBlockBytes = 256 << 10;
  struct Work {
    std::vector<std::string_view> blocks;
    std::vector<uint64_t> sums;
  } work;
  for (const auto& [address, length] : ranges) {
    const std::string_view bytes(std::bit_cast<const char*>(address), length);
    for (size_t at = 0; at < length; at += kBlockBytes) work.blocks.push_back(bytes.substr(at, kBlockBytes));
  }
  work.sums.resize(work.blocks.size());
  const auto body = [](void* state, int64_t begin, int64_t end) {
    auto& [blocks, sums] = *static_cast<Work*>(state);
    for (int64_t i = begin; i < end; ++i) sums[i] = checksum(blocks[i]);
    return true;
  };
  ThreadPool::shared(std::max(threads, 1))->run(body, &work, std::ssize(work.blocks), 4);
  return checksum({reinterpret_cast<const char*>(work.sums.data()), work.sums.size() * sizeof(uint64_t)});
}

/// Files of this `kind` start with `opening`, and are usually named with `extension`. No other file is replaced.
void save_text(const nb::bytes& path, const std::string& text, const std::string& kind, const std::string& opening,
               const std::string& extension) {
  if (!file_starts_with(as_string(path), opening)) require_replaceable(as_string(path), kind, extension);
  write_file(as_string(path), {text});
}

}  // namespace

NB_MODULE(_runtime, m) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature.
  using namespace nb::literals;
  translate_errors();
  bind_device_tensor(m);

  nb::class_<Sources>(m, "Sources").def("require_different_from", [](const Sources& sources, const nb::bytes& path) {
    sources.require_different_from(as_string(path));
  });

  nb::class_<Image>(m, "Image")
      .def_static("load",
                  [](const nb::bytes& path, bool checks_weights, bool maps) {
                    const std::string file = as_string(path);
                    const nb::gil_scoped_release unlocked;
                    return load_image(file, checks_weights ? Checks::All : Checks::AllButWeights,
                                      maps ? Pages::Mapped : Pages::Copied);
                  })
      .def_static("from_bytes",
                  [](const nb::bytes& data) { return open_image(Bytes::copy({data.c_str(), data.size()})); })
      .def("to_bytes", to_bytes)
      .def("save",
           [](const Image& image, const nb::bytes& path) {
             const std::string file = as_string(path);
             const nb::gil_scoped_release unlocked;
             save_image(image, file);
           })
      .def("add_sources", [](Image& image, const Sources& sources) { image.sources.add(sources); })
      .def_prop_ro("target", [](const Image& image) { return target_of(image.signature); })
      .def_prop_ro("inputs", [](const Image& image) { return describe(image.signature.inputs); })
      .def_prop_ro("outputs", [](const Image& image) { return describe(image.signature.outputs); })
      .def_prop_ro("state_dtypes",
                   [](const Image& image) {
                     nb::dict dtypes;
                     for (const StateInfo& state : image.signature.states)
                       dtypes[to_python(state.tensor.name)] = to_python(str(state.source_dtype()));
                     return dtypes;
                   })
      .def_prop_ro("defaulted_inputs", [](const Image& image) { return to_list(image.signature.defaulted_inputs); })
      .def_prop_ro("externals",
                   [](const Image& image) {
                     nb::list externals;
                     for (const External& external : image.signature.externals)
                       externals.append(nb::make_tuple(static_cast<int>(external.kind), to_python(external.name),
                                                       to_python(external.library)));
                     return externals;
                   })
      .def_prop_ro("remarks", [](const Image& image) { return to_list(image.signature.remarks); })
      .def_prop_ro("metadata", [](const Image& image) {
        nb::dict metadata;
        for (const auto& [key, value] : image.signature.metadata) metadata[to_python(key)] = to_python(value);
        return metadata;
      });

  m.def("checksum", [](const nb::ndarray<const uint8_t, nb::c_contig>& bytes) {
    return checksum({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  });
  m.def("checksum_of_ranges", checksum_of_ranges);
  m.def("release_free_memory", [] { malloc_trim(0); }, Unlocked());
  m.def("save_text", save_text);

  nb::class_<Cancellation>(m, "Cancellation")
      .def(nb::init<>())
      .def_prop_rw(
          "is_set", [](const Cancellation& self) { return self.is_set.load(); },
          [](Cancellation& self, bool value) { self.is_set = value; });

  nb::class_<Model>(m, "Model")
      .def("__init__", create_model, "image"_a, "threads"_a.none(), "memory_limit"_a.none(), "functions"_a)
      .def("run", run<const Model>, "inputs"_a, "out"_a, "timeout"_a.none(), "stream"_a,
           "cancellation"_a.none() = nb::none(), "allocate"_a.none() = nb::none())
      .def("call", call<const Model>)
      .def("profile", profile)
      .def("simulate", simulate)
      .def_prop_ro("threads", &Model::threads);

  nb::class_<Started>(m, "State")
      .def(
          "__init__", [](Started* self, const Model& model) { new (self) Started{model, State(model.signature())}; },
          nb::keep_alive<1, 2>())
      .def("run", run<Started>, "inputs"_a, "out"_a, "timeout"_a.none(), "stream"_a,
           "cancellation"_a.none() = nb::none(), "allocate"_a.none() = nb::none())
      .def("call", call<Started>)
      .def("set", [](Started& self, const std::string& name,
                     nb::handle array) { self.state.set(name, borrow(array, false).view); })
      .def_prop_ro("length", [](const Started& self) { return self.state.length(); })
      .def("truncate", [](Started& self, int64_t length) { self.state.truncate(length); })
      .def(
          "select", [](Started& self, const std::vector<int64_t>& rows) { self.state.select(rows); }, Unlocked())
      .def("reset", [](Started& self) { self.state.reset(); })
      // The model is passed only so that the copy keeps it alive, and not the original.
      .def(
          "fork",
          [](const Started& self, const Model&) {
            const nb::gil_scoped_release unlocked;
            return new Started(self);
          },
          nb::keep_alive<0, 2>());
}

}  // namespace treadle::python
