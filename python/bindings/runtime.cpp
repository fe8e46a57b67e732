// treadle._runtime: loads and runs compiled models.

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "runtime/model.h"
#include "shared.h"
#include "support/error.h"
#include "support/file.h"
#include "support/text.h"

namespace treadle::python {
namespace {

nb::list describe(const std::vector<TensorInfo>& tensors) {
  nb::list list;
  for (const TensorInfo& tensor : tensors) {
    nb::list shape;
    for (const Dimension& d : tensor.shape)
      shape.append(d.size >= 0 ? nb::object(nb::int_(d.size)) : to_python(d.name));
    list.append(nb::make_tuple(to_python(tensor.name), to_python(str(tensor.dtype)), nb::tuple(shape)));
  }
  return list;
}

nb::list to_list(const std::vector<std::string>& texts) {
  nb::list list;
  for (const std::string& text : texts) list.append(to_python(text));
  return list;
}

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
  RunOptions options;

 private:
  TensorView hold(nb::handle array, const TensorInfo& info, bool is_output) {
    try {
      return held_.emplace_back(borrow(array, is_output)).view;
    } catch (const Error& error) {
      fail("{} {}: {}", is_output ? "output" : "input", quote(info.name), error.what());
    }
  }

  std::vector<Borrowed> held_;
};

nb::list run(const Model& model, const nb::list& inputs, const nb::list& out, std::optional<double> timeout) {
  Arguments arguments(model.signature(), inputs, out);
  arguments.options.timeout = timeout;
  nb::list results;
  for (const Tensor& tensor : arguments.run(model))
    results.append(tensor.bytes.data() ? to_python(tensor) : nb::none());
  return results;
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
                               entries[i].bytes));
  }
  return rows;
}

/// Arrays are copies, so the function may keep them. What it changes in a writable one is copied back.
Scalar call_back(nb::handle function, std::span<const CallbackArgument> arguments, DType result) {
  std::vector<Tensor> copies;
  for (const CallbackArgument& argument : arguments) copies.push_back(copy_to_tensor(argument.view));
  const nb::gil_scoped_acquire locked;
  nb::list values;
  for (size_t i = 0; i < copies.size(); ++i) {
    const Tensor& copy = copies[i];
    values.append(arguments[i].is_scalar
                      ? to_python(copy.dtype, copy.get(0))
                      : nb::make_tuple(to_python(copy), to_python(str(copy.dtype)), arguments[i].is_writable));
  }
  const nb::object returned = function(values);
  for (size_t i = 0; i < copies.size(); ++i) {
    if (arguments[i].is_writable) copy_to_view(copies[i], arguments[i].view);
  }
  try {
    return result == DType::Pointer || returned.is_none() ? Scalar() : scalar_from_python(returned, result);
  } catch (const nb::python_error&) {
    fail("a function that the model called returned {}, but the call is for a number of dtype {}",
         nb::repr(returned).c_str(), str(result));
  }
}

/// The Python object that owns the model keeps `functions` alive, where the garbage collector can see them.
void create_model(Model* model, const Image& image, std::optional<int64_t> threads, const nb::list& functions) {
  std::vector<Callback> callbacks;
  for (nb::handle function : functions)
    callbacks.push_back(function.is_none() ? Callback() : std::bind_front(call_back, function));
  new (model) Model(image, threads, std::move(callbacks));
}

std::string as_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

}  // namespace

NB_MODULE(_runtime, m) {  // NOLINT(performance-unnecessary-value-param): the macro's own signature.
  using namespace nb::literals;
  translate_errors();

  nb::class_<Image>(m, "Image")
      .def_static("load",
                  [](const nb::bytes& path) {
                    const std::string file = as_string(path);
                    const nb::gil_scoped_release unlocked;
                    return load_image(file);
                  })
      .def_static("from_bytes",
                  [](const nb::bytes& data) { return open_image(Bytes::copy({data.c_str(), data.size()})); })
      .def("to_bytes", [](const Image& image) { return nb::bytes(image.bytes.data(), image.bytes.size()); })
      .def("save",
           [](const Image& image, const nb::bytes& path) {
             const std::string file = as_string(path);
             const nb::gil_scoped_release unlocked;
             write_file(file, {image.bytes.view()});
           })
      .def_prop_ro("target", [](const Image& image) { return image.signature.target; })
      .def_prop_ro("inputs", [](const Image& image) { return describe(image.signature.inputs); })
      .def_prop_ro("outputs", [](const Image& image) { return describe(image.signature.outputs); })
      .def_prop_ro("defaulted_inputs", [](const Image& image) { return to_list(image.signature.defaulted_inputs); })
      .def_prop_ro("externals",
                   [](const Image& image) {
                     nb::list externals;
                     for (const External& external : image.signature.externals)
                       externals.append(nb::make_tuple(static_cast<int>(external.kind), to_python(external.name)));
                     return externals;
                   })
      .def_prop_ro("metadata", [](const Image& image) {
        nb::dict metadata;
        for (const auto& [key, value] : image.signature.metadata) metadata[to_python(key)] = to_python(value);
        return metadata;
      });

  m.def("write_file",
        [](const nb::bytes& path, const nb::bytes& data) { write_file(as_string(path), {as_string(data)}); });

  nb::class_<Model>(m, "Model")
      .def("__init__", create_model, "image"_a, "threads"_a.none(), "functions"_a)
      .def("run", run, "inputs"_a, "out"_a, "timeout"_a.none())
      .def("profile", profile)
      .def_prop_ro("threads", &Model::threads);
}

}  // namespace treadle::python
