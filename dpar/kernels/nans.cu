// mark_nans and restore_nans: carry NaN through NCCL's max and min, which drop it.
//
// Both see a float as the unsigned integer of its width, so they need no header and no
// floating-point arithmetic. Threads never wait for each other, and any grid covers any count.

template <typename Bits>
constexpr Bits ALL_BUT_SIGN = static_cast<Bits>(~0ull) >> 1;

// The built-in indices have 32 bits, and so would their products.
__device__ inline long long first_index() { return 1ll * blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline long long grid_size() { return 1ll * gridDim.x * blockDim.x; }

// Writes every mark: 1 for a NaN, else 0. Without its sign, a NaN's bits exceed those of infinity.
template <typename Bits>
__global__ void mark_nans(const Bits* values, unsigned char* marks, long long count,
                          unsigned long long infinity) {
  for (long long i = first_index(); i < count; i += grid_size()) {
    marks[i] = (values[i] & ALL_BUT_SIGN<Bits>) > infinity;
  }
}

// Every format reads these bits as a quiet NaN. The old sign goes, so all ranks get the same bits.
template <typename Bits>
__global__ void restore_nans(Bits* values, const unsigned char* marks, long long count) {
  for (long long i = first_index(); i < count; i += grid_size()) {
    if (marks[i]) values[i] = ALL_BUT_SIGN<Bits>;
  }
}
