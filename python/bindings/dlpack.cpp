#include "dlpack.h"

#include "runtime/c_api.h"
#include "runtime/gpu/pending_results.h"

namespace treadle::python {
namespace {

/// A consumer takes a capsule over by renaming it.
constexpr const char* kUnused = "dltensor";

/// DLPack's DLManagedTensor.
struct Managed {
  TreadleTensor tensor;
  void* owner;
  void (*deleter)(Managed*);
};

/// Such a capsule has no flag for padded types, so its narrow elements would be packed.
void require_whole_bytes(DType dtype) {
  if (bits_of(dtype) < 8) fail("a GPU's array of {} cannot be shared through DLPack", str(dtype));
}

nb::object to_capsule(const Tensor& tensor) {
  require_whole_bytes(tensor.dtype);
  auto* own = new Tensor(tensor);
  auto* managed = new Managed{c_api::to_c(*own), own, [](Managed* self) {
                                delete static_cast<Tensor*>(self->owner);
                                delete self;
                              }};
  return nb::steal(PyCapsule_New(managed, kUnused, [](PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, kUnused)) return;
    auto* unused = static_cast<Managed*>(PyCapsule_GetPointer(capsule, kUnused));
    unused->deleter(unused);
  }));
}

}  // namespace

TensorView view_of_capsule(nb::handle capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), kUnused)) fail("its __dlpack__ did not return a fresh DLPack capsule");
  TensorView view = c_api::view_of(static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kUnused))->tensor);
  require_whole_bytes(view.dtype);
  return view;
}

void bind_device_tensor(nb::module_& m) {
  nb::class_<Tensor>(m, "DeviceTensor")
      .def_prop_ro("shape",
                   [](const Tensor& tensor) {
                     nb::list sizes;
                     for (const int64_t size : tensor.shape) sizes.append(size);
                     return nb::tuple(sizes);
                   })
      .def_prop_ro("device",
                   [](const Tensor& t) { return nb::make_tuple(static_cast<int>(t.device.kind), t.device.id); })
      .def("capsule", to_capsule)
      .def(
          "wait",
          [](const Tensor& tensor) { await_result({.data = tensor.bytes.data(), .device = tensor.device}, Site()); },
          Unlocked());
}

}  // namespace treadle::python
