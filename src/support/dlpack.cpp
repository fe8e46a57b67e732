#include "support/dlpack.h"

#include "support/error.h"

namespace treadle {
namespace {

uint8_t code_of(DType dtype) {
  switch (dtype) {
    case DType::I4:
    case DType::I2: return 0;
    case DType::U4:
    case DType::U2: return 1;
    case DType::BF16: return 4;
    case DType::Bool: return 6;
    case DType::F8E4M3FN: return 10;
    case DType::F8E4M3FNUZ: return 11;
    case DType::F8E5M2: return 12;
    case DType::F8E5M2FNUZ: return 13;
    case DType::F8E8M0: return 14;
    case DType::F6E2M3: return 15;
    case DType::F6E3M2: return 16;
    case DType::F4E2M1: return 17;
    default: return is_signed(dtype) ? 0 : is_unsigned(dtype) ? 1 : 2;
  }
}

}  // namespace

DlpackType to_dlpack(DType dtype) { return {code_of(dtype), static_cast<uint8_t>(bits_of(dtype))}; }

DType from_dlpack(DlpackType type, int lanes) {
  for (int number = static_cast<int>(DType::Bool); lanes == 1 && number <= static_cast<int>(kLastDType); ++number) {
    if (to_dlpack(static_cast<DType>(number)) == type) return static_cast<DType>(number);
  }
  fail("its dtype is not supported (DLPack code {}, {} bits, {} lanes)", type.code, type.bits, lanes);
}

}  // namespace treadle
