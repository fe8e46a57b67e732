/* The instruction that tensorize_roi_pool.py plugs in: it folds a row of 32 float16 values into 32 running maxima. */

#include <stdint.h>

int64_t merge_max_calls = 0;

/* Maps the bits of a float16 to an integer that sorts the same way. */
static int16_t sort_key(int16_t bits) { return bits < 0 ? (int16_t)(bits ^ 0x7fff) : bits; }

void merge_max(int16_t* out, const int16_t* row) {
  __atomic_fetch_add(&merge_max_calls, 1, __ATOMIC_RELAXED);
  for (int i = 0; i < 32; ++i) out[i] = sort_key(row[i]) > sort_key(out[i]) ? row[i] : out[i];
}
