#pragma once

// Arrays on a GPU cross to and from Python in DLPack's capsules.

#include "shared.h"

namespace treadle::python {

/// The capsule stays unused, so it keeps the array alive, and frees it.
TensorView view_of_capsule(nb::handle capsule);

/// Adds `DeviceTensor`, the class of a result that is on a GPU.
void bind_device_tensor(nb::module_& m);

}  // namespace treadle::python
