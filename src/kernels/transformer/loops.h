/* The kernels of transformer.h for the lanes in use. A translation unit includes this once. */
#ifndef RDL_KERNELS_TRANSFORMER_LOOPS_H
#define RDL_KERNELS_TRANSFORMER_LOOPS_H

#include "kernels/transformer/codes.h"
#include "math/exponential.h"

enum { PARTS = RDL_SUM_LANES / LANES, MOST_ROWS = 6, MOST_VECTORS = 8 };

LANE_INLINE float total_of(const vreal parts[PARTS]) {
    float sums[RDL_SUM_LANES];
    memcpy(sums, parts, sizeof sums);
    UNROLLED for (int half = RDL_SUM_LANES / 2; half > 0; half /= 2) {
        UNROLLED for (int i = 0; i < half; i++) sums[i] += sums[i + half];
    }
    return sums[0];
}

static void kernel_normalize(const float *x, const float *weight, int64_t count, float epsilon,
                             float *out) {
    vreal parts[PARTS] = {0};
    for (int64_t i = 0; i < count; i += RDL_SUM_LANES) {
        UNROLLED for (int64_t k = 0; k < PARTS; k++) {
            const vreal value = v_load(x + i + k * LANES);
            parts[k] += value * value;
        }
    }
    const float factor = 1 / sqrtf(total_of(parts) / (float)count + epsilon);
    for (int64_t i = 0; i < count; i += LANES)
        v_store(out + i, v_load(weight + i) * (v_load(x + i) * factor));
}

/* Half a head may be less than a vector, so this loop is left to the compiler. */
static void kernel_rotate(float *restrict x, const float *restrict cos, const float *restrict sin,
                          int64_t count) {
    const int64_t half = count / 2;
    for (int64_t i = 0; i < half; i++) {
        const float a = x[i], b = x[half + i];
        x[i] = a * cos[i] - b * sin[i];
        x[half + i] = b * cos[half + i] + a * sin[half + i];
    }
    for (int64_t i = 0; i < count; i += LANES)
        v_store(x + i, v_canonical(v_load(x + i)));
}

static void kernel_hadamard(float *x, int64_t count, int64_t order, int64_t stride) {
    const float factor = 1 / sqrtf((float)order);
    for (int64_t i = 0; i < count; i += LANES) {
        vreal v = v_load(x + i) * factor;
        UNROLLED for (word half = 1; half < LANES; half *= 2) {
            if (half < stride) continue;
            const vbits sign = V_MASK((v_lane_index() & half) != 0) & SIGN_BIT;
            v = v_real(v_permute(v_bits(v), v_lane_index() ^ half)) + v_real(v_bits(v) ^ sign);
        }
        v_store(x + i, v);
    }
    for (int64_t half = stride > LANES ? stride : LANES; half < order * stride; half *= 2) {
        for (int64_t i = 0; i < count / 2; i += LANES) {
            float *low = x + i + (i & -half);
            const vreal a = v_load(low), b = v_load(low + half);
            v_store(low, a + b);
            v_store(low + half, a - b);
        }
    }
}

/* Scales the scores, hides those that are masked, and returns the largest that is not NaN. */
LANE_INLINE float scale_scores(float *scores, int64_t count, int64_t length, const uint8_t *mask,
                               float scale) {
    const vreal hidden = v_splat(-INFINITY);
    vreal largest = v_splat(-FLT_MAX);
    for (int64_t i = 0; i < count; i += LANES) {
        vreal x = v_load(scores + i) * scale;
        if (i + LANES > length) {
            uint8_t shown[LANES] = {0};
            for (int64_t k = 0; i + k < length; k++)
                shown[k] = mask ? mask[i + k] : 1;
            x = v_select(V_MASK(v_load_narrow(shown, 1) == 0), hidden, x);
        } else if (mask) {
            x = v_select(V_MASK(v_load_narrow(mask + i, 1) == 0), hidden, x);
        }
        v_store(scores + i, x);
        largest = v_max(largest, v_select(v_is_nan(x), hidden, x));
    }
    float lanes[LANES], result = -FLT_MAX;
    v_store(lanes, largest);
    for (int i = 0; i < LANES; i++)
        result = lanes[i] > result ? lanes[i] : result;
    return result;
}

static float kernel_exponentiate(float *scores, int64_t count, int64_t length, const uint8_t *mask,
                                 float scale) {
    const float largest = scale_scores(scores, count, length, mask, scale);
    vreal parts[PARTS] = {0};
    for (int64_t i = 0; i < count; i += RDL_SUM_LANES) {
        UNROLLED for (int64_t k = 0; k < PARTS; k++) {
            const vreal weight = v_exp(v_load(scores + i + k * LANES) - largest);
            v_store(scores + i + k * LANES, weight);
            parts[k] += weight;
        }
    }
    return total_of(parts);
}

LANE_INLINE void multiply_tile(const rdl_small_gemm *gemm, int64_t row, int64_t column, int rows,
                               int vectors) {
    const float *a = gemm->a + row * gemm->a_stride;
    const char *b = gemm->b + column * (int64_t)sizeof(float);
    float *c = gemm->c + row * gemm->c_stride + column;
    vreal sums[MOST_ROWS][MOST_VECTORS];
    UNROLLED for (int64_t r = 0; r < rows; r++) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) {
            sums[r][v] = gemm->first ? v_splat(0) : v_load(c + r * gemm->c_stride + v * LANES);
        }
    }
    for (int64_t k = 0; k < gemm->depth; k++, b += gemm->b_stride) {
        UNROLLED for (int64_t r = 0; r < rows; r++) {
            const vreal factor = v_splat(a[r * gemm->a_stride + k]);
            UNROLLED for (int v = 0; v < vectors; v++) {
                sums[r][v] = v_fma(factor, v_load(b + (size_t)v * sizeof(vreal)), sums[r][v]);
            }
        }
    }
    UNROLLED for (int64_t r = 0; r < rows; r++) {
        UNROLLED for (int64_t v = 0; v < vectors; v++) {
            v_store(c + r * gemm->c_stride + v * LANES, sums[r][v]);
        }
    }
}

/* Takes `rows` rows at a time from `row`, and returns the first that is left. */
LANE_INLINE int64_t multiply_rows(const rdl_small_gemm *gemm, int64_t row, int rows, int vectors) {
    const int64_t width = (int64_t)vectors * LANES;
    for (; row + rows <= gemm->rows; row += rows) {
        int64_t column = 0;
        for (; column + width <= gemm->columns; column += width)
            multiply_tile(gemm, row, column, rows, vectors);
        for (; column < gemm->columns; column += LANES == 8 ? 2 * LANES : LANES)
            multiply_tile(gemm, row, column, rows, LANES == 8 ? 2 : 1);
    }
    return row;
}

/* Fewer rows take wider tiles, so that enough sums are in flight. */
static void kernel_small_gemm(const rdl_small_gemm *given) {
    const rdl_small_gemm gemm = *given;
    int64_t row = multiply_rows(&gemm, 0, MOST_ROWS, LANE_REGISTERS / 8);
    row = multiply_rows(&gemm, row, 2, 4);
    multiply_rows(&gemm, row, 1, LANES == 16 ? 4 : MOST_VECTORS);
}

static void kernel_gate(float *gates, const float *x, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) {
        const vreal gate = v_load(gates + i);
        v_store(gates + i, gate / (1 + v_exp(-gate)) * v_load(x + i));
    }
}

static void kernel_add(float *sums, const float *x, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        v_store(sums + i, v_canonical(v_load(sums + i) + v_load(x + i)));
}

#define TRANSFORMER_KERNELS                                                                        \
    {                                                                                              \
        kernel_normalize, kernel_rotate, kernel_hadamard, kernel_exponentiate, kernel_small_gemm,  \
            kernel_gemm_codes, kernel_gate, kernel_add                                             \
    }

#endif
