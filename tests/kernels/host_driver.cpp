// Runs one kernel of memcpy.cu on the host, thread by thread. test_memcpy_on_host.py writes the
// launch to stdin, and reads every buffer back from stdout.

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <cuda_runtime_api.h>
#include <vector_types.h>

#define __launch_bounds__(threads)
static uint3 blockIdx, threadIdx;

#include "memcpy.cu"

struct Launch {
  long long scatter, flat_dtype, threads, blocks, tensors;
  double scale;
};

// The buffer starts `shift` bytes past a page. Only the `bytes` after its first `skipped` exist.
struct Layout {
  long long present, shift, skipped, bytes;
};

static void require(bool succeeded, const char* what) {
  if (succeeded) return;
  perror(what);
  exit(1);
}

static void read_into(void* to, size_t bytes) {
  require(fread(to, 1, bytes, stdin) == bytes, "short input");
}

template <typename T>
static T* read_array(size_t count) {
  T* array = new T[count];
  read_into(array, count * sizeof(T));
  return array;
}

// A stray access nearby is caught by the sanitizer, and one further off by the page protection.
static char* read_buffer(const Layout& layout) {
  constexpr size_t MARGIN = 1 << 16;  // A multiple of any page size.
  const size_t start = MARGIN + layout.shift + layout.skipped;
  const size_t open = start / MARGIN * MARGIN - MARGIN;
  const size_t end = ((start + layout.bytes) / MARGIN + 2) * MARGIN;
  void* mapping = mmap(nullptr, end, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapping != MAP_FAILED, "mmap");
  char* base = static_cast<char*>(mapping);
  require(mprotect(base + open, end - open, PROT_READ | PROT_WRITE) == 0, "mprotect");
  ASAN_POISON_MEMORY_REGION(base + open, end - open);
  ASAN_UNPOISON_MEMORY_REGION(base + start, layout.bytes);
  read_into(base + start, layout.bytes);
  return base + MARGIN + layout.shift;
}

template <typename Flat>
static void run(const Launch& launch, const Chunk* chunks, void* const* tensors, void* flat) {
  for (blockIdx.x = 0; blockIdx.x < launch.blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < launch.threads; ++threadIdx.x) {
      if (launch.scatter) {
        memcpy_scatter(chunks, tensors, static_cast<Flat*>(flat), launch.scale);
      } else {
        memcpy_gather(chunks, tensors, static_cast<Flat*>(flat), launch.scale);
      }
    }
  }
}

int main() {
  Launch launch;
  read_into(&launch, sizeof launch);
  const Chunk* chunks = read_array<Chunk>(launch.blocks);
  const Layout* layouts = read_array<Layout>(launch.tensors + 1);
  void** buffers = new void*[launch.tensors + 1];
  for (int i = 0; i <= launch.tensors; ++i) {
    buffers[i] = layouts[i].present ? read_buffer(layouts[i]) : nullptr;
  }

  constexpr decltype(&run<float>) BY_DTYPE[] = {
      run<__half>, run<__nv_bfloat16>, run<float>, run<double>};
  BY_DTYPE[launch.flat_dtype](launch, chunks, buffers, buffers[launch.tensors]);

  for (int i = 0; i <= launch.tensors; ++i) {
    if (!buffers[i]) continue;
    fwrite(static_cast<char*>(buffers[i]) + layouts[i].skipped, 1, layouts[i].bytes, stdout);
  }
}
