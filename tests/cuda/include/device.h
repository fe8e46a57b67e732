#pragma once

// CUDA's built-in names, for g++. It includes nothing, since the tests compile many small modules.

extern "C" unsigned emulated_block();
extern "C" unsigned emulated_thread();
extern "C" void emulated_barrier(int line);

struct EmulatedIndex {
  unsigned x;
};

#define blockIdx (EmulatedIndex{emulated_block()})
#define threadIdx (EmulatedIndex{emulated_thread()})
#define __syncthreads() emulated_barrier(__LINE__)
#define __global__
#define __launch_bounds__(threads, resident)
#define __shared__ static thread_local
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, (float)(x))
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __ldg(place) (*(place))
#define __popcll __builtin_popcountll

// clang-format off
#define EMULATED_UNARY(name) extern "C" double name(double); extern "C" float name##f(float);
#define EMULATED_BINARY(name) extern "C" double name(double, double); extern "C" float name##f(float, float);
EMULATED_UNARY(fabs) EMULATED_UNARY(floor) EMULATED_UNARY(ceil) EMULATED_UNARY(rint) EMULATED_UNARY(trunc)
EMULATED_UNARY(sqrt) EMULATED_UNARY(exp) EMULATED_UNARY(log) EMULATED_UNARY(expm1) EMULATED_UNARY(log1p)
EMULATED_UNARY(sin) EMULATED_UNARY(cos) EMULATED_UNARY(tan) EMULATED_UNARY(asin) EMULATED_UNARY(acos)
EMULATED_UNARY(atan) EMULATED_UNARY(sinh) EMULATED_UNARY(cosh) EMULATED_UNARY(tanh) EMULATED_UNARY(asinh)
EMULATED_UNARY(acosh) EMULATED_UNARY(atanh) EMULATED_UNARY(erf) EMULATED_UNARY(erfc) EMULATED_UNARY(lgamma)
EMULATED_BINARY(pow) EMULATED_BINARY(fmod) EMULATED_BINARY(atan2)
extern "C" double fma(double, double, double);
extern "C" float fmaf(float, float, float);
// clang-format on

template <class T, class U>
T atomicCAS(T* place, U expected, T next) {
  T seen = expected;
  __atomic_compare_exchange(place, &seen, &next, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  return seen;
}

template <class T, class Fold>
T emulated_atomic(T* place, Fold fold) {
  T seen{};
  T next = fold(seen);
  while (!__atomic_compare_exchange(place, &seen, &next, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) next = fold(seen);
  return seen;
}

template <class T>
T atomicAdd(T* place, T term) {
  return emulated_atomic(place, [&](T held) { return held + term; });
}

template <class T>
T atomicMin(T* place, T term) {
  return emulated_atomic(place, [&](T held) { return term < held ? term : held; });
}

template <class T>
T atomicMax(T* place, T term) {
  return emulated_atomic(place, [&](T held) { return term > held ? term : held; });
}

struct EmulatedArgument {
  unsigned long bits;

  operator long long() const { return bits; }
  /// Without the mark of a device address.
  template <class T>
  operator T*() const {
    return (T*)(bits ^ (1UL << 62));
  }
};

template <class... Parameters, class... Taken>
void emulated_call(void (*kernel)(Parameters...), const unsigned long* arguments, Taken... taken) {
  if constexpr (sizeof...(Taken) == sizeof...(Parameters)) {
    kernel(taken...);
  } else {
    emulated_call(kernel, arguments + 1, taken..., EmulatedArgument{*arguments});
  }
}

template <class... Parameters>
constexpr unsigned long emulated_count(void (*)(Parameters...)) {
  return sizeof...(Parameters);
}

#define EMULATED_CALLER(name)                                         \
  extern "C" const unsigned long count_##name = emulated_count(name); \
  extern "C" void call_##name(const unsigned long* arguments) { emulated_call(name, arguments); }
