// Runs one kernel of nans.cu on the host, thread by thread:
//
//   driver KERNEL FIRST_BLOCK BLOCKS THREADS COUNT [INFINITY]
//
// The values and then the marks come from stdin, and go back to stdout. Blocks before FIRST_BLOCK
// do not run, and their elements do not exist.

#include <cstdint>
#include <cstdio>
#include <string>
#include <vector>

#define __global__
#define __device__
static struct { unsigned x; } blockIdx, threadIdx, blockDim, gridDim;

#include "nans.cu"

template <typename T>
static T* before(std::vector<T>& array, long long elements) {
  return reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(array.data()) - elements * sizeof(T));
}

template <typename Bits>
static int run(const std::string& kernel, unsigned first_block, long long count, char* last) {
  const long long skipped = 1ll * first_block * blockDim.x;
  const size_t size = count - skipped;
  // Exactly this long, so that the sanitizer sees an overrun of one element.
  std::vector<Bits> values(size);
  std::vector<unsigned char> marks(size);
  if (fread(values.data(), sizeof(Bits), size, stdin) != size) return 1;
  if (fread(marks.data(), 1, size, stdin) != size) return 1;

  const bool marking = kernel.find("mark_nans<") == 0;
  const unsigned long long infinity = marking ? std::stoull(last) : 0;
  for (blockIdx.x = first_block; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      if (marking) {
        mark_nans(before(values, skipped), before(marks, skipped), count, infinity);
      } else {
        restore_nans(before(values, skipped), before(marks, skipped), count);
      }
    }
  }
  fwrite(values.data(), sizeof(Bits), size, stdout);
  fwrite(marks.data(), 1, size, stdout);
  return 0;
}

int main(int, char** argv) {
  const std::string kernel = argv[1], bits = kernel.substr(kernel.find('<'));
  gridDim.x = std::stoul(argv[3]);
  blockDim.x = std::stoul(argv[4]);
  const auto run_kernel = bits == "<unsigned short>" ? run<unsigned short>
                          : bits == "<unsigned int>" ? run<unsigned int>
                                                     : run<unsigned long long>;
  return run_kernel(kernel, std::stoul(argv[2]), std::stoll(argv[5]), argv[6]);
}
