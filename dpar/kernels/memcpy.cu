// memcpy_gather and memcpy_scatter: many tensors to and from one flat buffer, in one launch.
//
// Each block moves one chunk of the table (table.py), with the arithmetic of cpu.py. Threads never
// wait for each other, so the tests can run this file on the host, one thread after another.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

constexpr int THREADS = 256;
constexpr int VECTOR_BYTES = 16;
// A thread issues this many loads before it uses the first, so that their latencies overlap.
constexpr int LOADS_IN_FLIGHT = 4;

// Mirror DTYPES and CHUNK in table.py. Offsets and counts are in elements.
enum Dtype : int { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

struct alignas(VECTOR_BYTES) Chunk {
  long long flat_offset;
  long long tensor_offset;
  int tensor;
  unsigned count;
  Dtype dtype;
  int unused;
};

// The tensors' addresses are an argument, so that no launch has to upload them. This many keep all
// the arguments within 4,096 bytes. `Chunk::tensor` is an index here. Mirrored in cuda.py.
constexpr int TENSORS_A_LAUNCH = 480;
struct Tensors {
  void* addresses[TENSORS_A_LAUNCH];
};

// CuPy compiles with -ftz=true, under which C++ float arithmetic and casts flush subnormals to
// zero. Inline PTX is exempt, and the headers' 16-bit conversions are inline PTX already.
#ifdef __CUDA_ARCH__
__device__ inline float multiply(float a, float b) {
  float product;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}
__device__ inline void cast(float x, double& y) { asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x)); }
__device__ inline void cast(double x, float& y) {
  asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x));
}
#else
inline float multiply(float a, float b) { return a * b; }
inline void cast(float x, double& y) { y = x; }
inline void cast(double x, float& y) { y = static_cast<float>(x); }
#endif
__device__ inline double multiply(double a, double b) { return a * b; }

__device__ inline void cast(float x, float& y) { y = x; }
__device__ inline void cast(double x, double& y) { y = x; }
__device__ inline void cast(__half x, float& y) { y = __half2float(x); }
__device__ inline void cast(float x, __half& y) { y = __float2half_rn(x); }
__device__ inline void cast(__nv_bfloat16 x, float& y) { y = __bfloat162float(x); }
__device__ inline void cast(float x, __nv_bfloat16& y) { y = __float2bfloat16_rn(x); }

// Between 16 and 64 bits, go by way of float, as torch does.
template <typename From, typename To>
__device__ inline void cast(From x, To& y) {
  float between;
  cast(x, between);
  cast(between, y);
}

template <bool Wide> struct Arithmetic { using type = float; };
template <> struct Arithmetic<true> { using type = double; };

template <typename To, typename From, typename Real>
__device__ __forceinline__ To convert(From x, Real scale) {
  Real real;
  To y;
  cast(x, real);
  cast(multiply(real, scale), y);
  return y;
}

// N elements as they cross the memory bus: whole 16-byte words, or else one bare element.
template <typename T, int N>
struct Pack {
  static constexpr int LOADS = N * sizeof(T) / VECTOR_BYTES;
  uint4 words[LOADS];
};
template <typename T>
struct Pack<T, 1> {
  static constexpr int LOADS = 1;
  T element;
};

template <int N, typename From, typename To, typename Real>
__device__ __forceinline__ void move_packs(const From* from, To* to, unsigned packs, Real scale) {
  using Input = Pack<From, N>;
  using Output = Pack<To, N>;
  constexpr int DEPTH = LOADS_IN_FLIGHT / Input::LOADS;
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < packs; first += DEPTH * THREADS) {
    const Input* source = reinterpret_cast<const Input*>(from) + first;
    Output* target = reinterpret_cast<Output*>(to) + first;
    Input inputs[DEPTH] = {};
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      if (first + k * THREADS < packs) inputs[k] = source[k * THREADS];
    }
#pragma unroll
    for (int k = 0; k < DEPTH; ++k) {
      From x[N];
      To y[N];
      Output output;
      memcpy(x, &inputs[k], sizeof x);
#pragma unroll
      for (int i = 0; i < N; ++i) y[i] = convert<To>(x[i], scale);
      memcpy(&output, y, sizeof y);
      if (first + k * THREADS < packs) target[k * THREADS] = output;
    }
  }
}

__device__ inline bool is_aligned(const void* address) {
  return reinterpret_cast<unsigned long long>(address) % VECTOR_BYTES == 0;
}

template <typename From, typename To>
__device__ __forceinline__ void move(const From* from, To* to, unsigned count, double scale) {
  typename Arithmetic<sizeof(From) == 8 || sizeof(To) == 8>::type factor;
  cast(scale, factor);
  // The fewest elements that fill whole words on both sides.
  constexpr int N = VECTOR_BYTES / (sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
  const unsigned packs = is_aligned(from) && is_aligned(to) ? count / N : 0;
  move_packs<N>(from, to, packs, factor);
  move_packs<1>(from + packs * N, to + packs * N, count - packs * N, factor);
}

template <typename T>
__device__ __forceinline__ void fill_zeros(T* to, unsigned count) {
  constexpr int N = VECTOR_BYTES / sizeof(T);
  const unsigned words = is_aligned(to) ? count / N : 0;
  for (unsigned i = threadIdx.x; i < words; i += THREADS) reinterpret_cast<uint4*>(to)[i] = uint4{};
  for (unsigned i = words * N + threadIdx.x; i < count; i += THREADS) cast(0.0f, to[i]);
}

// Calls `action` with a typed pointer to the chunk's first element in its tensor.
template <typename Action>
__device__ __forceinline__ void with_elements(const Chunk& chunk, void* tensor, Action action) {
#ifdef __CUDA_ARCH__
  // The compiler cannot tell this of a pointer read from memory, and would use generic addressing.
  __builtin_assume(__isGlobal(tensor));
#endif
  switch (chunk.dtype) {
    case FLOAT16: return action(static_cast<__half*>(tensor) + chunk.tensor_offset);
    case BFLOAT16: return action(static_cast<__nv_bfloat16*>(tensor) + chunk.tensor_offset);
    case FLOAT32: return action(static_cast<float*>(tensor) + chunk.tensor_offset);
    case FLOAT64: return action(static_cast<double*>(tensor) + chunk.tensor_offset);
  }
}

// A null tensor is a missing one: gather writes zeros for it, and scatter skips it.
// Without __grid_constant__, each thread might copy all of `tensors` to local memory to index it.
template <typename Flat>
__global__ void __launch_bounds__(THREADS)
memcpy_gather(const Chunk* chunks, const __grid_constant__ Tensors tensors, Flat* flat,
              double scale) {
  const Chunk chunk = chunks[blockIdx.x];
  void* const tensor = tensors.addresses[chunk.tensor];
  Flat* const to = flat + chunk.flat_offset;
  if (!tensor) return fill_zeros(to, chunk.count);
  with_elements(chunk, tensor, [&](const auto* from) { move(from, to, chunk.count, scale); });
}

template <typename Flat>
__global__ void __launch_bounds__(THREADS)
memcpy_scatter(const Chunk* chunks, const __grid_constant__ Tensors tensors, const Flat* flat,
               double scale) {
  const Chunk chunk = chunks[blockIdx.x];
  void* const tensor = tensors.addresses[chunk.tensor];
  const Flat* const from = flat + chunk.flat_offset;
  if (!tensor) return;
  with_elements(chunk, tensor, [&](auto* to) { move(from, to, chunk.count, scale); });
}
