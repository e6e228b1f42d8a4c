// Runs one kernel of memcpy.cu on the host, thread by thread. test_memcpy_on_host.py writes the
// launches to stdin, and reads every buffer back from stdout.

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

struct Call {
  long long scatter, flat_dtype, threads, chunks, launches, tensors;
  double scale;
};

struct Launch {
  long long blocks, first_chunk, first_tensor, tensors;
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
static void run(const Call& call, const Launch& launch, const Chunk* chunks, void* const* buffers) {
  Tensors tensors = {};
  memcpy(tensors.addresses, buffers + launch.first_tensor, launch.tensors * sizeof(void*));
  Flat* const flat = static_cast<Flat*>(buffers[call.tensors]);
  for (blockIdx.x = 0; blockIdx.x < launch.blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < call.threads; ++threadIdx.x) {
      if (call.scatter) {
        memcpy_scatter(chunks + launch.first_chunk, tensors, flat, call.scale);
      } else {
        memcpy_gather(chunks + launch.first_chunk, tensors, flat, call.scale);
      }
    }
  }
}

int main() {
  Call call;
  read_into(&call, sizeof call);
  const Chunk* chunks = read_array<Chunk>(call.chunks);
  const Launch* launches = read_array<Launch>(call.launches);
  const Layout* layouts = read_array<Layout>(call.tensors + 1);
  void** buffers = new void*[call.tensors + 1];
  for (int i = 0; i <= call.tensors; ++i) {
    buffers[i] = layouts[i].present ? read_buffer(layouts[i]) : nullptr;
  }

  constexpr decltype(&run<float>) BY_DTYPE[] = {
      run<__half>, run<__nv_bfloat16>, run<float>, run<double>};
  for (int i = 0; i < call.launches; ++i) {
    BY_DTYPE[call.flat_dtype](call, launches[i], chunks, buffers);
  }

  for (int i = 0; i <= call.tensors; ++i) {
    if (!buffers[i]) continue;
    fwrite(static_cast<char*>(buffers[i]) + layouts[i].skipped, 1, layouts[i].bytes, stdout);
  }
}
