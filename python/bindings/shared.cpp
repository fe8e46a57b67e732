#include "shared.h"

#include <unistd.h>

#include "support/dlpack.h"
#include "support/error.h"

namespace treadle::python {
namespace {

void set_error(const char* message, ErrorKind kind = ErrorKind::General) {
  const nb::object error =
      nb::module_::import_("treadle._error").attr("error_of_kind")(static_cast<int>(kind), to_python(message));
  PyErr_SetObject(error.type().ptr(), error.ptr());
}

}  // namespace

void translate_errors() {
  nb::register_exception_translator([](const std::exception_ptr& exception, void*) {
    try {
      std::rethrow_exception(exception);
    } catch (const Error& error) {
      set_error(error.what(), error.kind());
    } catch (const std::bad_alloc& error) {
      set_error(message_of(error));
    } catch (const std::length_error& error) {
      set_error(message_of(error));
    }
  });
}

void check_signals() {
  // Only the main thread handles signals, and the others should not wait for the GIL in vain.
  if (gettid() != getpid()) return;
  const nb::gil_scoped_acquire locked;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::str to_python(std::string_view text) {
  return nb::steal<nb::str>(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

nb::object to_python(const Tensor& tensor) {
  const std::vector<size_t> shape(tensor.shape.begin(), tensor.shape.end());
  const nb::capsule owner(new Bytes(tensor.bytes), [](void* bytes) noexcept { delete static_cast<Bytes*>(bytes); });
  const DType dtype = tensor.dtype == DType::BF16 ? DType::U16 : is_tiny(tensor.dtype) ? DType::U8 : tensor.dtype;
  const auto [code, bits] = to_dlpack(dtype);
  return nb::ndarray<nb::numpy>(tensor.bytes.data(), shape.size(), shape.data(), owner, nullptr, {code, bits, 1})
      .cast();
}

nb::object to_python(DType dtype, Scalar value) {
  if (is_float(dtype)) return nb::float_(value.f);
  if (dtype == DType::Bool) return nb::bool_(value.i != 0);
  return dtype == DType::U64 ? nb::int_(static_cast<uint64_t>(value.i)) : nb::int_(value.i);
}

Scalar scalar_from_python(nb::handle value, DType dtype) {
  Scalar scalar;
  if (is_float(dtype)) {
    scalar.f = PyFloat_AsDouble(value.ptr());
  } else {
    scalar.i = dtype == DType::Bool ? PyObject_IsTrue(value.ptr())
                                    : static_cast<int64_t>(PyLong_AsUnsignedLongLongMask(value.ptr()));
  }
  if (PyErr_Occurred()) throw nb::python_error();
  return scalar;
}

Borrowed borrow(nb::handle object, bool for_writing) {
  std::optional<DType> named;
  if (nb::isinstance<nb::tuple>(object)) {
    named = parse_dtype(nb::str(object[1]).c_str());
    object = nb::borrow<nb::tuple>(object)[0];
  }
  Borrowed result;
  if (!nb::try_cast(object, result.array, false)) fail("it cannot be read as a dense array");
  if (nb::ndarray<> writable; for_writing && !nb::try_cast(object, writable, false)) fail("the array is read-only");
  const auto& array = result.array;
  if (array.device_type() != nb::device::cpu::value) fail("it is not in the CPU's memory");
  const nb::dlpack::dtype type = array.dtype();
  if (type.bits < 8) fail("its elements are packed, {} bits each", type.bits);
  result.view = {named ? *named : from_dlpack({type.code, type.bits}, type.lanes),
                 {array.shape_ptr(), array.shape_ptr() + array.ndim()},
                 {array.stride_ptr(), array.stride_ptr() + array.ndim()},
                 const_cast<void*>(array.data())};
  return result;
}

}  // namespace treadle::python
