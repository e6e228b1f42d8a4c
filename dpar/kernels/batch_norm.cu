// What synchronised batch norm does around its two allreduces, each side in one launch.
//
//   forward:   torch's statistics, pack_moments, allreduce, unpack_moments, torch's normalization
//   backward:  torch's sums or sum_gradients, pack_gradient_sums, allreduce, torch's gradient
//
// `Real` is the type of the statistics: double for double input, else float. Except in
// sum_gradients, a thread has one channel. moments.py explains the limbs, and is their CPU twin.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

constexpr int WARP = 32;

// Mirrors DTYPES in batch_norm.py. A layer's own vectors may each be of any of these, or absent.
enum Dtype : int { FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT64 };

__device__ inline float widen(__half x) { return __half2float(x); }
__device__ inline float widen(__nv_bfloat16 x) { return __bfloat162float(x); }

__device__ __forceinline__ double load(const void* vector, Dtype dtype, long long i) {
  switch (dtype) {
    case FLOAT16: return widen(static_cast<const __half*>(vector)[i]);
    case BFLOAT16: return widen(static_cast<const __nv_bfloat16*>(vector)[i]);
    case FLOAT32: return static_cast<const float*>(vector)[i];
    case FLOAT64: return static_cast<const double*>(vector)[i];
    default: return static_cast<const long long*>(vector)[i];
  }
}

// From 64 bits to 16, go by way of float, as torch does.
__device__ __forceinline__ void store(void* vector, Dtype dtype, long long i, double x) {
  switch (dtype) {
    case FLOAT16: static_cast<__half*>(vector)[i] = __float2half_rn(x); break;
    case BFLOAT16: static_cast<__nv_bfloat16*>(vector)[i] = __float2bfloat16_rn(x); break;
    case FLOAT32: static_cast<float*>(vector)[i] = x; break;
    case FLOAT64: static_cast<double*>(vector)[i] = x; break;
    default: static_cast<long long*>(vector)[i] = x;
  }
}

// The built-in indices have 32 bits, and so would their product.
__device__ inline long long thread_number() { return 1ll * blockIdx.x * blockDim.x + threadIdx.x; }

constexpr double SCALE = 0x1p-100;
template <typename Real> constexpr int MEAN_LIMBS = sizeof(Real) == 4 ? 1 : 3;
template <typename Real> constexpr int LIMBS = sizeof(Real) == 4 ? 3 : 7;

__device__ inline double leading(double value, int bits) {
  return __longlong_as_double(__double_as_longlong(value) & -(1ll << (53 - bits)));
}

__device__ inline void cut_in_thirds(double value, double* limbs) {
  const double high = leading(value, 18), both = leading(value, 36);
  limbs[0] = high;
  limbs[1] = both - high;
  limbs[2] = value - both;
}

template <typename Real>
__device__ __forceinline__ void cut_into_limbs(Real mean, double* limbs) {
  // The compiler may fuse a plain product into a later subtraction, which would skip its rounding.
  const double value = mean * SCALE, square = __dmul_rn(value, value);
  if constexpr (sizeof(Real) == 4) {
    limbs[0] = value;
    limbs[1] = leading(square, 24);
    limbs[2] = square - limbs[1];
  } else {
    cut_in_thirds(value, limbs);
    if (!isfinite(value)) limbs[1] = limbs[2] = 0;
    cut_in_thirds(square, limbs + 3);
    limbs[6] = fma(value, value, -square);
  }
}

template <int START, int STOP>
__device__ __forceinline__ double added(const double* limbs) {
  double total = limbs[START];
#pragma unroll
  for (int k = START + 1; k < STOP; ++k) total += limbs[k];
  return total;
}

// Writes this rank's term of the sum, and counts the batch. With a count of 0 it reads no moments.
template <typename Real>
__global__ void pack_moments(long long channels, double count, const Real* mean,
                             const Real* variance, double* sums, void* batches,
                             Dtype batches_dtype) {
  const long long c = thread_number();
  if (c >= channels) return;
  double limbs[LIMBS<Real> + 1];
  cut_into_limbs<Real>(count ? mean[c] : 0, limbs);
  limbs[LIMBS<Real>] = count ? variance[c] : 0;
#pragma unroll
  for (int k = 0; k <= LIMBS<Real>; ++k) sums[k * channels + c] = limbs[k] * count;
  if (c > 0) return;
  sums[(LIMBS<Real> + 1) * channels] = count;
  if (batches) store(batches, batches_dtype, 0, load(batches, batches_dtype, 0) + 1);
}

__device__ __forceinline__ void move_towards(void* running, Dtype dtype, long long c, double value,
                                             double momentum) {
  const double old = load(running, dtype, c);
  store(running, dtype, c, old + (value - old) * momentum);
}

// Writes four rows of `statistics`: mean, 1 / deviation, weight and bias. It also moves the running
// statistics, by `momentum`, or by 1 / `batches` where that is given.
template <typename Real>
__global__ void unpack_moments(long long channels, const double* sums, Real* statistics, double eps,
                               double momentum, const void* batches, Dtype batches_dtype,
                               void* running_mean, Dtype mean_dtype, void* running_var,
                               Dtype var_dtype, const void* weight, Dtype weight_dtype,
                               const void* bias, Dtype bias_dtype) {
  constexpr int FIRST_SQUARE = MEAN_LIMBS<Real>, VARIANCE = LIMBS<Real>;
  const long long c = thread_number();
  if (c >= channels) return;
  const double count = sums[(VARIANCE + 1) * channels], divisor = count ? count : 1;
  double rows[VARIANCE + 1], limbs[VARIANCE];
#pragma unroll
  for (int k = 0; k <= VARIANCE; ++k) rows[k] = sums[k * channels + c];
  const Real mean = added<0, FIRST_SQUARE>(rows) / (divisor * SCALE);

  cut_into_limbs(mean, limbs);
#pragma unroll
  for (int k = 0; k < VARIANCE; ++k) rows[k] -= __dmul_rn(limbs[k], count);
  const double offset = added<0, FIRST_SQUARE>(rows) / divisor;
  const double between = added<FIRST_SQUARE, VARIANCE>(rows) / divisor -
                         __dmul_rn(offset, 2 * added<0, FIRST_SQUARE>(limbs) + offset);
  const double variance = rows[VARIANCE] / divisor + (between < 0 ? 0 : between) / (SCALE * SCALE);

  statistics[c] = mean;
  statistics[channels + c] = 1 / sqrt(variance + eps);
  statistics[2 * channels + c] = weight ? load(weight, weight_dtype, c) : 1;
  statistics[3 * channels + c] = bias ? load(bias, bias_dtype, c) : 0;
  if (!running_mean || count < 2) return;  // The host refuses a single value, but only later.
  if (batches) momentum = 1 / load(batches, batches_dtype, 0);
  move_towards(running_mean, mean_dtype, c, mean, momentum);
  move_towards(running_var, var_dtype, c, variance * (count / (count - 1)), momentum);
}

// The sums of gradient, and of gradient * (input - mean), for 16-bit activations. Unless channels
// are last, torch's kernel rounds its partial sums to 16 bits, where they overflow.
//
// Both tensors are samples x channels x positions, with strides in elements. A channel has `parts`
// warps, and each writes one element of `totals` and of `products`, which are parts x channels.
template <typename Half>
__global__ void sum_gradients(long long samples, long long channels, long long positions,
                              long long parts, const Half* gradient, long long gradient_sample,
                              long long gradient_channel, long long gradient_position,
                              const Half* input, long long input_sample, long long input_channel,
                              long long input_position, const float* mean, float* totals,
                              float* products) {
  // A thread issues this many pairs of loads before it uses one, so that their latencies overlap.
  constexpr int DEPTH = 4;
  const long long lanes = parts * WARP, c = thread_number() / lanes, lane = thread_number() % lanes;
  if (c >= channels) return;
  gradient += c * gradient_channel;
  input += c * input_channel;
  const float centre = mean[c];

  // Each lane takes every `lanes`th value of the channel, and steps there without a division.
  const long long sample_step = lanes / positions, position_step = lanes % positions;
  long long sample = lane / positions, position = lane % positions;
  float total = 0, product = 0;
  while (sample < samples) {
    float g[DEPTH], x[DEPTH];
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      const bool exists = sample < samples;
      g[k] = exists ? widen(gradient[sample * gradient_sample + position * gradient_position]) : 0;
      x[k] = exists ? widen(input[sample * input_sample + position * input_position]) : centre;
      sample += sample_step;
      position += position_step;
      if (position >= positions) position -= positions, ++sample;
    }
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      total += g[k];
      product += g[k] * (x[k] - centre);
    }
  }
#pragma unroll
  for (int distance = WARP / 2; distance > 0; distance /= 2) {
    total += __shfl_down_sync(~0u, total, distance);
    product += __shfl_down_sync(~0u, product, distance);
  }
  if (lane % WARP > 0) return;
  totals[lane / WARP * channels + c] = total;
  products[lane / WARP * channels + c] = product;
}

// Adds up the parts of those two sums, and writes the weight's and the bias's gradients. The two
// rows of `means` get the sums over the global `count`. torch's kernel for the input's gradient
// would divide by a count of 32 bits, so it is given these means, and `one` as the count.
template <typename Real>
__global__ void pack_gradient_sums(long long channels, long long parts, const Real* totals,
                                   const Real* products, const Real* inverse_std,
                                   const double* count, Real* means, int* one,
                                   void* weight_gradient, Dtype weight_dtype, void* bias_gradient,
                                   Dtype bias_dtype) {
  const long long c = thread_number();
  if (c >= channels) return;
  double total = 0, product = 0;
#pragma unroll 8
  for (long long part = 0; part < parts; ++part) {
    total += totals[part * channels + c];
    product += products[part * channels + c];
  }
  // A rank without values has no gradient, even where the others have made the statistics NaN.
  if (weight_gradient) store(weight_gradient, weight_dtype, c, parts ? product * inverse_std[c] : 0);
  if (bias_gradient) store(bias_gradient, bias_dtype, c, total);
  const double divisor = *count ? *count : 1;
  means[c] = total / divisor;
  means[channels + c] = product / divisor;
  if (c == 0) *one = 1;
}
