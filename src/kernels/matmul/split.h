/* Whole rows of prepared bytes by tokens, where bytes can only be multiplied into 16 bits.
 *
 * A weight's unsigned code is at most 255, so some products fit in 16 bits if the token's positive
 * values among them add up to at most 128, and its negative ones likewise. Most do. So a token is
 * *split*: values that break this are set to 0, and listed as *strays* to be multiplied apart. A
 * vector of bytes then takes 2.5 instructions if four products meet in 16 bits, or 3 if two do,
 * where widening takes over 4. */
#ifndef RDL_KERNELS_MATMUL_SPLIT_H
#define RDL_KERNELS_MATMUL_SPLIT_H

#include "kernels/kernels.h"

/* How many products meet. A word's first two values always do, as do its last two. With FOURS they
 * also meet those of the other word in each eight columns. */
typedef enum rdl_split { RDL_UNSPLIT, RDL_SPLIT_TWOS, RDL_SPLIT_FOURS } rdl_split;

typedef struct rdl_stray_word {
    uint32_t column, values;
} rdl_stray_word;

typedef struct rdl_split_token {
    int32_t strays, sum; /* The sum is of all its values. */
    char values[];       /* Signed, and followed by the strays. */
} rdl_split_token;

/* With more, the next simpler way is faster. */
RDL_INLINE int64_t rdl_most_strays(rdl_split split, int64_t depth) {
    return depth / (split == RDL_SPLIT_FOURS ? 64 : 32);
}

RDL_INLINE int64_t rdl_split_token_size(int64_t depth) {
    return (int64_t)sizeof(rdl_split_token) + depth +
           rdl_most_strays(RDL_SPLIT_TWOS, depth) * (int64_t)sizeof(rdl_stray_word);
}

#endif
