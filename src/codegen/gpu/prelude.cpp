#include "codegen/gpu/prelude.h"

namespace treadle {
namespace {

constexpr std::string_view kCudaPrelude = R"(typedef long long i64;
typedef unsigned long long u64;
typedef double f64;
#define KERNEL(threads, resident) extern "C" __global__ void __launch_bounds__(threads, resident)
#define BUFFER(type, name, unaliased) type* unaliased name
#define OPEN(type, name)
#define RESTRICT __restrict__
#define READ_ONLY(element) __ldg(&element)
#define GLOBAL
#define LOCAL
#define SHARED(declaration) __shared__ __align__(16) declaration
#define ALIGNED(bytes) __align__(bytes)
#define ADDRESS(pointer) ((u64)(pointer))
#define BLOCK blockIdx.x
#define THREAD threadIdx.x
#define BARRIER __syncthreads()
#if __CUDA_ARCH__ >= 700
#define PAUSE __nanosleep
#else
#define PAUSE(nanoseconds)
#endif
#define bits_of_f32 __float_as_uint
#define f32_of_bits __uint_as_float
#define bits_of_f64(x) ((u64)__double_as_longlong(x))
#define f64_of_bits(x) __longlong_as_double((i64)(x))
#define count_bits __popcll
#define swap32 atomicCAS
#define swap64 atomicCAS
#define atomic_add atomicAdd
#define atomic_min atomicMin
#define atomic_max atomicMax
)";

constexpr std::string_view kCudaHalves = R"(#include <cuda_fp16.h>
#define from_half(x) __half2float(__ushort_as_half(x))
#define to_half(x) __half_as_ushort(__float2half_rn(x))
)";

constexpr std::string_view kOpenClPrelude = R"(#pragma OPENCL FP_CONTRACT OFF
typedef long i64;
typedef unsigned long u64;
#if defined(cl_khr_int64_base_atomics) && !defined(WITHOUT_EXTENSIONS)
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
#define swap64 atom_cmpxchg
#else
#define swap64(place, expected, next) atomics_of_64_bits_which_this_device_lacks
#endif
#define KERNEL(threads, resident) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define BUFFER(type, name, unaliased) __global char* unaliased name##_base, u64 name##_offset
#define OPEN(type, name) __global type* name = (__global type*)(name##_base + name##_offset)
#define RESTRICT restrict
#define READ_ONLY(element) element
#define GLOBAL __global
#define LOCAL __local
#define SHARED(declaration) __local declaration __attribute__((aligned(16)))
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define ADDRESS(pointer) ((size_t)(pointer))
#define BLOCK get_group_id(0)
#define THREAD get_local_id(0)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define bits_of_f32(x) as_uint(x)
#define f32_of_bits(x) as_float((u32)(x))
#define count_bits popcount
#define swap32 atomic_cmpxchg
)";

constexpr std::string_view kOpenClHalves = R"(float from_half(u16 x) { return vload_half(0, (const half*)&x); }
u16 to_half(float x) { u16 bits; vstore_half_rte(x, 0, (half*)&bits); return bits; }
)";

constexpr std::string_view kSharedPrelude = R"(typedef signed char i8;
typedef unsigned char u8;
typedef short i16;
typedef unsigned short u16;
typedef int i32;
typedef unsigned int u32;
typedef float f32;
)";

constexpr std::string_view kNativeDoubles = R"(#define F64(function) function
#define add_f64(a, b) ((a) + (b))
#define subtract_f64(a, b) ((a) - (b))
#define multiply_f64(a, b) ((a) * (b))
#define divide_f64(a, b) ((a) / (b))
#define negate_f64(a) (-(a))
#define compare_f64(a, relation, b) ((a) relation (b))
#define f64_of_f32(x) ((f64)(x))
#define f64_of_i64(x) ((f64)(x))
#define f64_of_u64(x) ((f64)(x))
#define f32_of_f64(x) ((f32)(x))
#define i64_of_f64(x) ((i64)(x))
#define u64_of_f64(x) ((u64)(x))
)";

constexpr std::string_view kOpenClDoubles = R"(#if defined(cl_khr_fp64) && !defined(WITHOUT_EXTENSIONS)
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#define bits_of_f64(x) as_ulong(x)
#define f64_of_bits(x) as_double((u64)(x))
)";

}  // namespace

std::string prelude(DeviceKind dialect, const Needs& needs) {
  const bool is_cuda = dialect == DeviceKind::Cuda;
  std::string text = needs.cub ? "#include <cub/block/block_scan.cuh>\n" : "";
  text.append(kSharedPrelude).append(is_cuda ? kCudaPrelude : kOpenClPrelude);
  if (needs.halves) text += is_cuda ? kCudaHalves : kOpenClHalves;
  if (!needs.doubles) return text;
  if (is_cuda) return text.append(kNativeDoubles);
  return text.append(kOpenClDoubles).append(kNativeDoubles).append("#else\n").append(emulated_float64()) + "#endif\n";
}

}  // namespace treadle
