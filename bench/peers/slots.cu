// Maps positions to cache slots, in pages of 64: the launch that an engine adds after a top-k that cannot map them itself.
#include <cuda_runtime.h>

constexpr int kPageSize = 64;
constexpr int kThreads = 128;  // must divide k

__global__ void positions_to_slots(const int* positions, const int* table, int* slots, int k, int pages) {
  cudaGridDependencySynchronize();
  const int at = blockIdx.y * k + blockIdx.x * blockDim.x + threadIdx.x;
  const int position = positions[at];
  slots[at] = position < 0 ? -1 : table[blockIdx.y * pages + position / kPageSize] * kPageSize + position % kPageSize;
}

extern "C" int to_slots(int* positions, int* table, int* slots, long rows, long k, long pages, cudaStream_t stream) {
  cudaLaunchAttribute pdl{cudaLaunchAttributeProgrammaticStreamSerialization};
  pdl.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(k / kThreads, rows), kThreads, 0, stream, &pdl, 1};
  return cudaLaunchKernelEx(&config, positions_to_slots, positions, table, slots, k, pages);
}
