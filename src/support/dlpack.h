#pragma once

// Element types as DLPack numbers them.

#include "support/dtype.h"

namespace treadle {

struct DlpackType {
  uint8_t code;
  uint8_t bits;
  bool operator==(const DlpackType&) const = default;
};

DlpackType to_dlpack(DType dtype);
/// A type that Treadle lacks is an `Error`.
DType from_dlpack(DlpackType type, int lanes);

}  // namespace treadle
