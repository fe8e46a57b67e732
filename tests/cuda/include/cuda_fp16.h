#pragma once

#define __ushort_as_half(x) __builtin_bit_cast(_Float16, (unsigned short)(x))
#define __half_as_ushort(x) __builtin_bit_cast(unsigned short, x)
#define __half2float(x) ((float)(x))
#define __float2half_rn(x) ((_Float16)(float)(x))
