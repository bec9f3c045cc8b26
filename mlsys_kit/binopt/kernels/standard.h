// NVRTC has CUDA's device functions built in, and no C library. This stands in for the standard headers that
// kernels include.
#ifndef BINOPT_STANDARD_H
#define BINOPT_STANDARD_H
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
typedef unsigned long long uintptr_t;
namespace std { using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t, ::size_t; }
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define INT64_MAX LLONG_MAX
#define INT64_MIN LLONG_MIN
#define FLT_MAX 0x1.fffffep127f
#define FLT_MIN 0x1p-126f
#define FLT_EPSILON 0x1p-23f
#define DBL_MAX 0x1.fffffffffffffp1023
#define DBL_MIN 0x1p-1022
#define DBL_EPSILON 0x1p-52
namespace std {
using ::abs, ::fabs, ::floor, ::ceil, ::round, ::fmin, ::fmax, ::fmod, ::fma, ::isnan, ::isinf, ::isfinite;
using ::sqrt, ::pow, ::exp, ::exp2, ::expm1, ::log, ::log2, ::log1p, ::erf, ::sin, ::cos, ::tan, ::tanh, ::atan2;
template <class T> __device__ constexpr T min(T a, T b) { return b < a ? b : a; }
template <class T> __device__ constexpr T max(T a, T b) { return a < b ? b : a; }
template <class T> struct numeric_limits;
#define BINOPT_LIMITS(T, LOWEST, MIN, MAX, EPSILON, INFINITE) \
  template <> struct numeric_limits<T> { \
    __device__ static constexpr T lowest() { return LOWEST; } \
    __device__ static constexpr T min() { return MIN; } \
    __device__ static constexpr T max() { return MAX; } \
    __device__ static constexpr T epsilon() { return EPSILON; } \
    __device__ static T infinity() { return INFINITE; } \
  };
BINOPT_LIMITS(float, -FLT_MAX, FLT_MIN, FLT_MAX, FLT_EPSILON, INFINITY)
BINOPT_LIMITS(double, -DBL_MAX, DBL_MIN, DBL_MAX, DBL_EPSILON, INFINITY)
BINOPT_LIMITS(int, INT_MIN, INT_MIN, INT_MAX, 0, 0)
BINOPT_LIMITS(long long, LLONG_MIN, LLONG_MIN, LLONG_MAX, 0, 0)
}
#endif
