// C entry points for DeepGEMM's sm_90 indexer kernels, in place of its JIT: contiguous tensors, 32 or 64 heads of 128 channels, pages
// of 64, 132 SMs. Tiles, stages, tensor maps and launch attributes are the ones that its host code chooses.
//
// This file is built twice. SGLang's copy of DeepGEMM has the faster decode kernel, for one or two rows a request. vLLM's (-DVLLM)
// serves four rows. The schedule and the prefill kernel are the same in both, and are taken from vLLM's.
#include <cuda.h>

#include <deep_gemm/impls/sm90_fp8_mqa_logits.cuh>
#include <deep_gemm/impls/sm90_fp8_paged_mqa_logits.cuh>

constexpr uint32_t kSms = 132;
constexpr uint32_t kDim = 128;
constexpr uint32_t kPageSize = 64;
constexpr uint32_t kPageBytes = kPageSize * (kDim + 4);
constexpr uint32_t kStages = 3;
constexpr uint32_t kTile = 256;  // keys
constexpr uint32_t kTmaThreads = 128;
constexpr uint32_t kMathThreads = 512;

// Sizes and box start at the innermost dimension. Bytes are e4m3 rows, which are swizzled; anything else is float32.
template <typename T, int rank>
CUtensorMap tensor_map(T* base, const cuuint64_t (&sizes)[rank], const cuuint64_t (&byte_strides)[rank - 1],
                       const cuuint32_t (&box)[rank]) {
  void* encode = nullptr;
  cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &encode, 12000, cudaEnableDefault);
  const cuuint32_t steps[] = {1, 1, 1};
  const auto dtype = sizeof(T) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32;
  const auto swizzle = sizeof(T) == 1 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map{};
  reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encode)(&map, dtype, rank, base, sizes, byte_strides, box, steps,
                                                              CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                                                              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

// With programmatic dependent launch, which both engines turn on.
template <typename Kernel, typename... Arguments>
int launch(Kernel kernel, uint32_t cluster, uint32_t smem_bytes, cudaStream_t stream, Arguments... arguments) {
  cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, smem_bytes);
  cudaLaunchAttribute attributes[2] = {{cudaLaunchAttributeProgrammaticStreamSerialization}, {cudaLaunchAttributeClusterDimension}};
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].val.clusterDim = {cluster, 1, 1};
  const cudaLaunchConfig_t config{kSms, kTmaThreads + kMathThreads, smem_bytes, stream, attributes, cluster > 1 ? 2u : 1u};
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

// Four rows of a request go to a cluster of two blocks, two to each.
template <uint32_t heads, uint32_t next_n>
int paged(uint8_t* q, float* weights, uint8_t* cache, uint32_t* lens, uint32_t* table, uint32_t* schedule, float* out,
          uint32_t requests, uint32_t pages, uint32_t width, cudaStream_t stream) {
  constexpr uint32_t cluster = next_n == 4 ? 2 : 1;
  constexpr uint32_t block_rows = next_n / cluster;
  constexpr uint32_t query_bytes = kStages * (block_rows * heads * kDim + 1024) + 1024;
  constexpr uint32_t key_bytes = kTile / kPageSize * (kStages * (kPageSize * kDim + 1024) + 1024);
  const auto kernel = deep_gemm::sm90_fp8_paged_mqa_logits<next_n, heads, kDim, kPageSize, true, false, kStages, kStages, kTile,
                                                           kTmaThreads, kMathThreads,
#ifdef VLLM
                                                           cluster,
#endif
                                                           float>;
  return launch(kernel, cluster, query_bytes + key_bytes + 68, stream,
                requests, width, width / kPageSize, lens, out, table, nullptr, schedule,
                tensor_map(q, {kDim, requests * next_n * heads}, {kDim}, {kDim, block_rows * heads}),
                tensor_map(cache, {kDim, kPageSize, pages}, {kDim, kPageBytes}, {kDim, kPageSize, 1}),
                tensor_map(reinterpret_cast<float*>(cache + kPageSize * kDim), {kPageSize, pages}, {kPageBytes}, {kPageSize, 1}),
                tensor_map(weights, {heads, requests * next_n}, {heads * 4}, {heads, block_rows}));
}

extern "C" int deepgemm_paged(uint8_t* q, float* weights, uint8_t* cache, uint32_t* lens, uint32_t* table, uint32_t* schedule,
                              float* out, long requests, long next_n, long heads, long pages, long width, cudaStream_t stream) {
#ifdef VLLM
  const auto variant = heads == 64 ? paged<64, 4> : paged<32, 4>;
#else
  const auto variant = heads == 64 ? (next_n == 2 ? paged<64, 2> : paged<64, 1>) : (next_n == 2 ? paged<32, 2> : paged<32, 1>);
#endif
  return variant(q, weights, cache, lens, table, schedule, out, requests, pages, width, stream);
}

#ifdef VLLM
extern "C" int deepgemm_schedule(uint32_t* lens, uint32_t* schedule, long requests, long next_n, cudaStream_t stream) {
  using deep_gemm::sched::sm90_paged_mqa_logits_metadata;
  const auto kernel = next_n == 4 ? sm90_paged_mqa_logits_metadata<kTile, kSms / 2> : sm90_paged_mqa_logits_metadata<kTile, kSms>;
  const uint32_t padded = (requests + 31) / 32 * 32;
  kernel<<<1, 32, padded * 4, stream>>>(requests, padded, next_n, true, 1, lens, nullptr, schedule);
  return cudaGetLastError();
}

template <uint32_t heads>
int ragged(uint8_t* q, float* weights, uint8_t* keys, float* scales, uint32_t* starts, uint32_t* ends, float* out, uint32_t rows,
           uint32_t length, uint32_t width, cudaStream_t stream) {
  constexpr uint32_t block_rows = 128 / heads;
  constexpr uint32_t smem_bytes = kStages * (block_rows * heads + kTile) * (kDim + 4) + 164;
  const auto kernel =
      deep_gemm::sm90_fp8_mqa_logits<heads, kDim, block_rows, kTile, kStages, kStages, kSms, kTmaThreads, kMathThreads, float>;
  return launch(kernel, 1, smem_bytes, stream,
                rows, length, width, starts, ends, out,
                tensor_map(q, {kDim, rows * heads}, {kDim}, {kDim, block_rows * heads}),
                tensor_map(keys, {kDim, length}, {kDim}, {kDim, kTile}),
                tensor_map(scales, {length, 1}, {0}, {kTile, 1}),
                tensor_map(weights, {heads, rows}, {heads * 4}, {heads, block_rows}));
}

extern "C" int deepgemm_ragged(uint8_t* q, float* weights, uint8_t* keys, float* scales, uint32_t* starts, uint32_t* ends, float* out,
                               long rows, long heads, long length, long width, cudaStream_t stream) {
  return (heads == 64 ? ragged<64> : ragged<32>)(q, weights, keys, scales, starts, ends, out, rows, length, width, stream);
}
#endif
