// CUB's whole-array scan and selection, for gpu.py. With no scratch memory, each only says how much it needs.

#include <cub/device/device_scan.cuh>
#include <cub/device/device_select.cuh>

extern "C" int scan(void* scratch, size_t* bytes, const float* x, float* y, int count) {
  return cub::DeviceScan::InclusiveSum(scratch, *bytes, x, y, count);
}

extern "C" int compact(void* scratch, size_t* bytes, const float* x, const bool* mask, float* y, int* kept, int count) {
  return cub::DeviceSelect::Flagged(scratch, *bytes, x, mask, y, kept, count);
}
