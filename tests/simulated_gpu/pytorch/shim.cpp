// What torch needs from a CUDA back end that Python cannot give it: a device guard for autograd's
// device threads, the hooks that say CUDA is there, and allocators.
//
// torch calls the guard and frees memory while it holds locks, so neither may wait for the GIL.
// They write to a journal instead, which the simulator reads before it does anything else.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>
#include <torch/library.h>

#include <algorithm>
#include <deque>
#include <map>
#include <mutex>

namespace {

constexpr auto CUDA = c10::DeviceType::CUDA;

// Mirrored in shim.py.
enum Kind : int64_t { FREE, RECORD_EVENT, WAIT_FOR_EVENT, DESTROY_EVENT, RECORD_STREAM };
struct Entry {
  int64_t kind, subject, device, stream;
};

// Never destroyed, because tensors are still freed while the process exits.
auto& mutex = *new std::mutex;
auto& journal = *new std::deque<Entry>;
auto& pinned_sizes = *new std::map<const char*, size_t>;
int64_t events_made = 0;

int gpu_count = 0;
int64_t to_backing = 0;
void* (*allocate_on_device)(size_t) = nullptr;
int64_t callback_streams[64] = {};
bool* has_context = nullptr;
bool is_capturing = false;
// CUDA's own current device, which CuPy sees.
thread_local c10::DeviceIndex cuda_device = 0;
// Where a guard would have gone back to, had that device had a context. torch calls it current.
thread_local c10::DeviceIndex deferred_device = -1;
thread_local int64_t current_streams[64] = {};

void note(Kind kind, const void* subject, int64_t device = 0, int64_t stream = 0) {
  std::lock_guard<std::mutex> guard(mutex);
  journal.push_back({kind, reinterpret_cast<int64_t>(subject), device, stream});
}

c10::DeviceIndex torch_device() { return deferred_device < 0 ? cuda_device : deferred_device; }

c10::DeviceIndex index_of(c10::Device device) {
  return device.has_index() ? device.index() : torch_device();
}

void cuda_set_device(int index) {
  cuda_device = index;
  has_context[index] = true;
}

// These two behave as SetDevice and MaybeSetDevice in c10/cuda/CUDAFunctions.cpp.
void select_device(int index) {
  deferred_device = -1;
  if (index != cuda_device) cuda_set_device(index);
}

void go_back_to(int index) {
  if (has_context[index]) return select_device(index);
  deferred_device = index;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return CUDA; }
  c10::DeviceIndex deviceCount() const noexcept override { return gpu_count; }
  c10::Device getDevice() const override { return {CUDA, torch_device()}; }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    go_back_to(index_of(device));
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < gpu_count, "CUDA error: invalid device ordinal");
    select_device(index_of(device));
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const auto old = getDevice();
    setDevice(device);
    return old;
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, {CUDA, index_of(device)});
  }
  c10::Stream getStream(c10::Device device) const override {
    const auto index = index_of(device);
    return c10::Stream(c10::Stream::UNSAFE, {CUDA, index}, current_streams[index]);
  }
  // A future's callbacks run on one of these.
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    const auto index = index_of(device);
    return c10::Stream(c10::Stream::UNSAFE, {CUDA, index}, callback_streams[index]);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    const auto old = getStream(stream.device());
    current_streams[stream.device_index()] = stream.id();
    return old;
  }
  // Optimizers ask, and only some releases have this. Any capture counts, whatever its stream.
  bool isStreamCapturing(const c10::Stream&) const { return is_capturing; }
  void record(void** event, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag) const override {
    if (!*event) *event = reinterpret_cast<void*>(__sync_add_and_fetch(&events_made, 1));
    note(RECORD_EVENT, *event, stream.device_index(), stream.id());
  }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) note(WAIT_FOR_EVENT, event, stream.device_index(), stream.id());
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    if (event) note(DESTROY_EVENT, event);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    if (data) note(RECORD_STREAM, data.get(), stream.device_index(), stream.id());
  }
};

struct DeviceAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void* address = size ? allocate_on_device(size) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, address || !size, "the simulated GPU is out of memory");
    return {address, address, [](void* freed) { note(FREE, freed); }, {CUDA, torch_device()}};
  }
  void copy_data(void*, const void*, size_t) const override { TORCH_CHECK(false, "not simulated"); }
} device_allocator;

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    // torch borrows any context that exists.
    if (std::count(has_context, has_context + gpu_count, true) == 0) cuda_set_device(cuda_device);
    void* address = aligned_alloc(64, (size / 64 + 1) * 64);
    std::lock_guard<std::mutex> guard(mutex);
    pinned_sizes[static_cast<char*>(address)] = size;
    return {address, address, release, c10::kCPU};
  }
  static void release(void* address) {
    std::lock_guard<std::mutex> guard(mutex);
    pinned_sizes.erase(static_cast<char*>(address));
    free(address);
  }
  void copy_data(void* to, const void* from, size_t size) const override { memcpy(to, from, size); }
} pinned_allocator;

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return gpu_count > 0; }
  bool hasCUDA() const override { return gpu_count > 0; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return has_context[index]; }
  // A CUDA build asks before attention. Only some releases have the second function.
  long versionCuDNN() const override { return 0; }
  long versionRuntimeCuDNN() const { return 0; }
  int getNumGPUs() const override { return gpu_count; }
  c10::DeviceIndex deviceCount() const override { return gpu_count; }
  c10::DeviceIndex current_device() const override { return torch_device(); }
  c10::DeviceIndex getCurrentDevice() const override { return torch_device(); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  bool isPinnedPtr(const void* data) const override {
    const auto* address = static_cast<const char*>(data);
    std::lock_guard<std::mutex> guard(mutex);
    auto block = pinned_sizes.upper_bound(address);
    return block != pinned_sizes.begin() && (--block, address < block->first + block->second);
  }
};

// DDP insists on timing itself.
struct NoTimer final : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

template <typename T>
using Maybe = std::optional<T>;

at::Tensor empty(c10::IntArrayRef size, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                 Maybe<at::Device> device, Maybe<bool>, Maybe<at::MemoryFormat> format) {
  const c10::DeviceGuard guard(device.value_or(at::Device(CUDA)));
  return at::detail::empty_generic(size, &device_allocator,
                                   c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                   c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device> device,
                         Maybe<bool>) {
  const c10::DeviceGuard guard(device.value_or(at::Device(CUDA)));
  return at::detail::empty_strided_generic(size, stride, &device_allocator,
                                           c10::DispatchKeySet(c10::DispatchKey::CUDA),
                                           c10::dtype_or_default(dtype));
}

// A CPU tensor over a device tensor's bytes, which it does not keep alive, and their addresses.
std::tuple<at::Tensor, int64_t, int64_t> backing(const at::Tensor& tensor) {
  const auto start = reinterpret_cast<int64_t>(tensor.const_data_ptr());
  const auto size = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(),
                                                     tensor.element_size());
  auto view = at::from_blob(reinterpret_cast<void*>(start + to_backing), tensor.sizes(),
                            tensor.strides(), at::TensorOptions(tensor.dtype()));
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return {view, start, start + static_cast<int64_t>(size)};
}

void call_cpu_kernel(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  const auto kind = keys.highestFunctionalityKey();
  op.callBoxedForDispatchKey(
      c10::toRuntimePerBackendFunctionalityKey(kind, c10::BackendComponent::CPUBit), *stack);
}

torch::Library& aten() {
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", {}, __FILE__, __LINE__);
  return library;
}

}  // namespace

TORCH_LIBRARY(simulated_gpu, library) {
  library.def("backing(Tensor tensor) -> (Tensor, int, int)", backing);
  for (auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative}) {
    library.impl("backing", torch::dispatch(key, torch::CppFunction::makeFallthrough()));
  }
}

extern "C" {

void install(int gpus, int64_t distance, void* (*allocate)(size_t), bool* contexts, int current) {
  gpu_count = gpus;
  has_context = contexts;
  cuda_device = current;
  to_backing = distance;
  allocate_on_device = allocate;
  c10::impl::device_guard_impl_registry[static_cast<size_t>(CUDA)].store(new Guard);
  // torch has already chosen its hooks, and keeps that object for good.
  static_assert(sizeof(Hooks) == sizeof(at::CUDAHooksInterface));
  new (const_cast<at::CUDAHooksInterface*>(&at::detail::getCUDAHooks())) Hooks;
  c10d::TimerRegistry()->Register(
      CUDA, [](c10::Device) { return std::make_unique<NoTimer>(); }, c10::REGISTRY_PREFERRED);
  aten().impl("empty.memory_format", torch::dispatch(c10::DispatchKey::CUDA, empty));
  aten().impl("empty_strided", torch::dispatch(c10::DispatchKey::CUDA, empty_strided));
}

// For operations that never look at the values, such as views.
void share_cpu_kernel(const char* name, const char* key) {
  aten().impl(name, torch::dispatch(c10::parseDispatchKey(key),
                                    torch::CppFunction::makeFromBoxedFunction<call_cpu_kernel>()));
}

bool next_entry(Entry* entry) {
  std::lock_guard<std::mutex> guard(mutex);
  if (journal.empty()) return false;
  *entry = journal.front();
  journal.pop_front();
  return true;
}

void set_callback_stream(int index, int64_t handle) { callback_streams[index] = handle; }
void set_capturing(bool value) { is_capturing = value; }
int get_cuda_device() { return cuda_device; }
void set_cuda_device(int index) { cuda_set_device(index); }
int get_torch_device() { return torch_device(); }
void set_torch_device(int index) { select_device(index); }
void restore_torch_device(int index) { go_back_to(index); }
int64_t get_stream(int index) { return current_streams[index]; }
void set_stream(int index, int64_t handle) { current_streams[index] = handle; }
}
