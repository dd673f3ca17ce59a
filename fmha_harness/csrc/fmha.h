/* The C entry point of a fused attention kernel. A shared library that exports the two functions at the
 * end of this file can be tested with `fmha-harness check path/to/lib.so`.
 *
 * Query row i of a sequence with n_q queries and n_kv keys stands at position p = i + n_kv - n_q. Its score
 * for key j is scale * q.k, and its output is softmax(scores of the visible keys) times V. A row with no
 * visible key gives zeros. Query head h reads KV head h / (heads / kv_heads).
 */
#ifndef FMHA_H
#define FMHA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FMHA_VERSION 1

enum fmha_status {
  FMHA_OK = 0,
  FMHA_UNSUPPORTED = 1,   /* a meaningful case that this kernel lacks */
  FMHA_INVALID = 2,       /* parameters that have no meaning */
  FMHA_OUT_OF_MEMORY = 3,
  FMHA_FAILED = 4         /* anything else, such as a CUDA error */
};

enum fmha_memory { FMHA_HOST = 0, FMHA_DEVICE = 1 };

enum fmha_precision {
  FMHA_FP32 = 0,
  FMHA_FP16 = 1,      /* fp16 tensors; the output may be accumulated in fp16 */
  FMHA_FP16_FP32 = 2, /* fp16 tensors, accumulated in fp32 */
  FMHA_BF16 = 3,
  FMHA_E4M3 = 4,      /* OCP FP8: no infinities, saturates at 448 */
  FMHA_INT8 = 5
};

/* Everything beyond dense, unmasked attention has a bit in `features`, so that one test refuses all that a
 * kernel lacks. A field that belongs to a feature means nothing while its bit is clear. */
enum fmha_feature {
  FMHA_CAUSAL = 1 << 0,        /* visible: j <= p */
  FMHA_WINDOW_LEFT = 1 << 1,   /* visible: j >= p - window_left */
  FMHA_WINDOW_RIGHT = 1 << 2,  /* visible: j <= p + window_right */
  FMHA_CHUNKS = 1 << 3,        /* visible: floor(j / chunk_size) == floor(p / chunk_size) */
  FMHA_MASK = 1 << 4,          /* visible: the byte for (i, j) in `mask` is not 0 */
  FMHA_SOFTCAP = 1 << 5,       /* score = softcap * tanh(score / softcap) */
  FMHA_ALIBI = 1 << 6,         /* then score -= alibi_slopes[h] * |p - j| */
  FMHA_SINKS = 1 << 7,         /* sinks[h] is one more logit in the denominator, not scaled, with no value */
  FMHA_LSE = 1 << 8,           /* write log(denominator), sink included, to `lse`; -inf if it is empty */
  FMHA_DECODE_SCALES = 1 << 9, /* the real Q is q_scale times the stored one; likewise K and V */
  FMHA_OUT_PRECISION = 1 << 10, /* `out` holds elements of out_precision, not of precision */
  FMHA_PACKED_Q = 1 << 11,     /* sequence b is tokens cu_seqlens_q[b] to cu_seqlens_q[b + 1] - 1 */
  FMHA_PACKED_KV = 1 << 12,    /* likewise for K and V, with cu_seqlens_kv */
  FMHA_Q_LENS = 1 << 13,       /* only the first q_lens[b] queries of sequence b exist */
  FMHA_KV_LENS = 1 << 14,      /* only the first kv_lens[b] keys of sequence b exist */
  FMHA_PAGED_KV = 1 << 15,     /* key j is token j % page_size of page block_table[b][j / page_size] */
  FMHA_INT8_WEIGHTS = 1 << 16  /* weight = min(127, round(weight * weight_scale)) / weight_scale */
};

/* Element (b, h, t, c) is data[b * batch_stride + h * head_stride + t * token_stride + c]. Strides count
 * elements and may be zero or negative. Only an element's own alignment is promised. In a packed tensor
 * batch_stride is unused; in a paged one it is the stride between pages. */
typedef struct fmha_tensor {
  void *data;
  int64_t batch_stride, head_stride, token_stride;
} fmha_tensor;

typedef struct fmha_params {
  uint32_t version;  /* FMHA_VERSION; refuse any other before reading on */
  int32_t memory;    /* fmha_memory: where every pointer below points, `stream` aside */
  int32_t precision; /* fmha_precision */
  uint32_t features; /* fmha_feature bits */

  int64_t batch, heads, kv_heads;
  int64_t s_q, s_kv; /* the length of every sequence; with ragged lengths, no sequence is longer */
  int64_t d, dv;     /* the head size of Q and K, and of V and `out` */
  fmha_tensor q, k, v, out;
  void *stream; /* a cudaStream_t for device memory, on which the work is queued; NULL is the default one */
  float scale;

  float softcap;
  int64_t window_left, window_right, chunk_size;
  fmha_tensor mask; /* bytes; t is the query row within its sequence and c the key, whatever the layout */
  fmha_tensor lse;  /* floats, one for each query row; packed if Q is */
  const float *alibi_slopes, *sinks; /* [heads] */

  float q_scale, k_scale, v_scale, weight_scale;

  const int32_t *cu_seqlens_q, *cu_seqlens_kv; /* [batch + 1] */
  const int32_t *q_lens, *kv_lens;             /* [batch] */
  const int32_t *block_table;                  /* [batch] rows, block_table_stride apart */
  int64_t block_table_stride, page_size;
  int32_t out_precision; /* fmha_precision */
} fmha_params;

#if defined(__GNUC__)
#define FMHA_EXPORT __attribute__((visibility("default")))
#else
#define FMHA_EXPORT
#endif

/* Both calls return an fmha_status. With any but FMHA_OK they leave a NUL-terminated sentence in `reason`,
 * which has room for reason_size bytes (and may be NULL if that is 0). */

/* Would fmha_forward take this case? Pointers may be compared with NULL, but are never read. */
FMHA_EXPORT int fmha_supports(const fmha_params *params, char *reason, size_t reason_size);

/* Compute attention. With device memory it may return as soon as the work is queued on `stream`. */
FMHA_EXPORT int fmha_forward(const fmha_params *params, char *reason, size_t reason_size);

#ifdef __cplusplus
}
#endif
#endif
