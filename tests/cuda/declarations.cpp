// Holds the runtime's own declarations of the driver API to cuda.h.

#include <cuda.h>

#include <type_traits>

#include "runtime/gpu/cuda_driver.h"

namespace treadle::cuda {
namespace {

/// The runtime has plain integers for enums.
template <class T>
struct Plain {
  using Type = T;
};
template <class T>
  requires std::is_enum_v<T>
struct Plain<T> {
  using Type = std::underlying_type_t<T>;
};
template <class T>
  requires std::is_enum_v<T>
struct Plain<T*> {
  using Type = std::underlying_type_t<T>*;
};
template <class Returned, class... Parameters>
struct Plain<Returned(Parameters...)> {
  using Type = Plain<Returned>::Type(typename Plain<Parameters>::Type...);
};

#define TREADLE_COMPARE(name, symbol, ...) \
  static_assert(std::is_same_v<Plain<decltype(symbol)>::Type, Result(__VA_ARGS__)>);
TREADLE_CUDA_FUNCTIONS(TREADLE_COMPARE)
TREADLE_NEWER_CUDA_FUNCTIONS(TREADLE_COMPARE)

static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kNoDevice == CUDA_ERROR_NO_DEVICE);
static_assert(kNotFound == CUDA_ERROR_NOT_FOUND);
static_assert(kCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(kCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(kPointerDevice == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL);
static_assert(kPtxTooNew == CUDA_ERROR_UNSUPPORTED_PTX_VERSION);
static_assert(kNoTiming == CU_EVENT_DISABLE_TIMING);
static_assert(kRelaxedCapture == CU_STREAM_CAPTURE_MODE_RELAXED);
static_assert(kNoDestructorSync == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
static_assert(kMoveReference == CU_GRAPH_USER_OBJECT_MOVE);
static_assert(kNonBlocking == CU_STREAM_NON_BLOCKING);

}  // namespace
}  // namespace treadle::cuda
