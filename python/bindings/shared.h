#pragma once

// What the two extension modules have in common.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include "support/tensor.h"

namespace treadle::python {

namespace nb = nanobind;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

inline std::string as_string(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

/// Makes this module's `Error`s, and a lack of memory, arrive as `treadle.Error`.
void translate_errors();

/// Runs Python's signal handlers, and throws what they raise, as they do for Ctrl-C. Call it without the GIL.
void check_signals();

/// Text from a model file need not be valid UTF-8.
nb::str to_python(std::string_view text);
/// A NumPy array that shares the tensor's memory. NumPy has no bfloat16, so that comes as its bits, in uint16.
nb::object to_python(const Tensor& tensor);

/// A Python bool, int or float.
nb::object to_python(DType dtype, Scalar value);
/// Raises what Python does if `value` is not a number of the right kind.
Scalar scalar_from_python(nb::handle value, DType dtype);

/// A Python array, borrowed through DLPack or the buffer protocol with no copy.
struct Borrowed {
  nb::ndarray<nb::ro> array;
  TensorView view;
};

/// A tuple of an array of unsigned integers and a dtype's name stands for the array of that dtype with those bits.
Borrowed borrow(nb::handle object, bool for_writing);

}  // namespace treadle::python
