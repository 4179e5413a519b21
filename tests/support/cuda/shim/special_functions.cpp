// The special-function unit, as inaccurate as NVIDIA's documentation allows: each result gets an
// error that is spread evenly over the documented bound, and is the same for the same argument.
#include <cfloat>

#include "cuda_shim.h"

namespace {

float flushed(float x) { return fabsf(x) < FLT_MIN ? copysignf(0, x) : x; }

// In [-1, 1).
double noise(float x) {
  std::uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  bits = (bits ^ bits >> 16) * 0x9e3779b1u;
  bits = (bits ^ bits >> 15) * 0x85ebca6bu;
  return std::int32_t(bits ^ bits >> 13) * 0x1p-31;
}

double ulp(double exact) {
  std::uint64_t bits;
  std::memcpy(&bits, &exact, sizeof bits);
  bits &= 0x7ff0000000000000;
  std::memcpy(&exact, &bits, sizeof bits);
  return exact * 0x1p-23;
}

// The final rounding takes half an ulp of the bound.
float within(double bound, double exact, float x) {
  return flushed(isfinite(exact) ? exact + (bound - ulp(exact) / 2) * noise(x) : exact);
}

}  // namespace

float shim::log2_with_error(float x) {
  const double exact = log2(double(flushed(x)));
  return within(0.5f <= x && x <= 2 ? 0x1p-22 : 2 * ulp(exact), exact, x);
}

float shim::exp2_with_error(float x) {
  const double exact = exp2(double(x));
  return flushed(x) == 0 ? 1 : within(2 * ulp(exact), exact, x);
}

float shim::reciprocal_with_error(float x) {
  const double exact = 1.0 / flushed(x);
  return within(ulp(exact), exact, x);
}

// For the test that holds this model to its bounds.
extern "C" __attribute__((visibility("default"))) void shim_special_functions(float x, float* out) {
  out[0] = shim::log2_with_error(x);
  out[1] = shim::exp2_with_error(x);
  out[2] = shim::reciprocal_with_error(x);
}
