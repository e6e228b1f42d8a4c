// Runs one kernel of batch_norm.cu on the host, thread by thread:
//
//   driver KERNEL BLOCKS THREADS ARRAYS
//
// stdin holds each array's address, length and bytes, and then 8 bytes for each argument. Pointers
// are moved to copies of the arrays, which go back to stdout.

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <tuple>
#include <type_traits>

#include <cuda_runtime_api.h>
#include <vector_types.h>

using std::isfinite;
static uint3 blockIdx, threadIdx, blockDim;

template <typename To, typename From>
static To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

static double __longlong_as_double(long long bits) { return same_bits<double>(bits); }
static long long __double_as_longlong(double value) { return same_bits<long long>(value); }
static double __dmul_rn(double a, double b) { return a * b; }

// A block's threads run from the last to the first, so the lanes above have left their values here.
static float shuffled[16][32];
static int shuffles;

static float __shfl_down_sync(unsigned, float value, int distance) {
  const int lane = threadIdx.x % 32;
  float* lanes = shuffled[shuffles++];
  lanes[lane] = value;
  return lane + distance < 32 ? lanes[lane + distance] : value;
}

#include "batch_norm.cu"

struct Array {
  uint64_t address, length;
  char* copy;  // Exactly this long, so that the sanitizer sees an overrun of one element.
};

static Array *arrays, *arrays_end;

static void require(bool holds, const char* problem) {
  if (holds) return;
  fputs(problem, stderr);
  exit(1);
}

static void read_into(void* to, size_t bytes) {
  require(fread(to, 1, bytes, stdin) == bytes, "short input");
}

static char* moved(uint64_t address) {
  for (Array* array = arrays; array < arrays_end; ++array) {
    if (address - array->address < array->length) return array->copy + (address - array->address);
  }
  require(address == 0, "a pointer is in no array");
  return nullptr;
}

template <typename T>
static T next_argument() {
  uint64_t bits;
  read_into(&bits, sizeof bits);
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(moved(bits));
  } else {
    return same_bits<T>(bits);
  }
}

template <typename... Parameters>
static void run(void (*kernel)(Parameters...), unsigned blocks) {
  const std::tuple<Parameters...> arguments{next_argument<Parameters>()...};
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = blockDim.x; threadIdx.x-- > 0;) {
      shuffles = 0;
      std::apply(kernel, arguments);
    }
  }
}

int main(int, char** argv) {
  blockDim.x = atoi(argv[3]);
  arrays = new Array[atoi(argv[4])];
  arrays_end = arrays + atoi(argv[4]);
  for (Array* array = arrays; array < arrays_end; ++array) {
    read_into(array, 2 * sizeof(uint64_t));
    read_into(array->copy = new char[array->length], array->length);
  }

#define RUN_IF_NAMED(kernel) \
  if (!strcmp(argv[1], #kernel)) run(kernel, atoi(argv[2]))
  RUN_IF_NAMED(pack_moments<float>);
  RUN_IF_NAMED(pack_moments<double>);
  RUN_IF_NAMED(unpack_moments<float>);
  RUN_IF_NAMED(unpack_moments<double>);
  RUN_IF_NAMED(sum_gradients<__half>);
  RUN_IF_NAMED(sum_gradients<__nv_bfloat16>);
  RUN_IF_NAMED(pack_gradient_sums<float>);
  RUN_IF_NAMED(pack_gradient_sums<double>);
  require(getchar() == EOF, "no kernel of that name takes those arguments");

  for (Array* array = arrays; array < arrays_end; ++array) {
    fwrite(array->copy, 1, array->length, stdout);
  }
}
