// C entry points for FlashInfer's sparse GQA kernel: contiguous tensors, head size 256, pages of 64, one request per token.
#include <flashinfer/attention/qsa_sparse_paged.cuh>

namespace qsa = flashinfer::qsa_sparse_paged;
using Format = qsa::KvFormat;

constexpr int kDim = 256;
constexpr int kPageSize = 64;
constexpr float kLog2E = 1.44269504f;

template <Format format>
int launch(qsa::Params params, cudaStream_t stream) {
  constexpr int tile = qsa::KvTraits<format>::kTileTokens;
  params.num_tiles = (params.topk + tile - 1) / tile;
  return qsa::SparsePagedAttention<format>(params, stream);
}

extern "C" int qsa_blocks_per_sm(long fp8) {
  int blocks = 0;
  fp8 ? qsa::CtasPerSm<Format::kFP8>(&blocks) : qsa::CtasPerSm<Format::kBF16>(&blocks);
  return blocks;
}

extern "C" int qsa_run(nv_bfloat16* q, uint8_t* keys, uint8_t* values, int* positions, int* table, int* requests,
                       nv_bfloat16* gate, nv_bfloat16* out, float* partial_out, float* partial_lse, long tokens,
                       long heads, long kv_heads, long pages, long k, long splits, long fp8, cudaStream_t stream) {
  qsa::Params params{};
  params.q = q;
  params.gate = gate;
  params.out = out;
  params.num_rows = params.num_requests = tokens;
  params.num_qo_heads = heads;
  params.group_size = heads / kv_heads;
  params.q_stride_head = params.out_stride_head = kDim;
  params.q_stride_row = params.out_stride_row = kDim * heads;
  params.score_scale = kLog2E / 16;  // 16 is the square root of kDim
  params.output_scale = 1;

  params.k_data = keys;
  params.v_data = values;
  params.num_blocks = pages;
  params.page_size = kPageSize;
  params.data_stride_head = fp8 ? kDim : 2 * kDim;  // in bytes
  params.data_stride_token = params.data_stride_head * kv_heads;
  params.data_stride_block = params.data_stride_token * kPageSize;

  params.indices = positions;
  params.topk = k;
  params.indices_stride_row = k + 1;
  params.block_table = table;
  params.table_width = params.table_stride_req = pages / tokens;
  params.token_to_req = requests;

  params.num_splits = splits;
  params.partial_out = partial_out;
  params.partial_lse = partial_lse;
  return fp8 ? launch<Format::kFP8>(params, stream) : launch<Format::kBF16>(params, stream);
}
