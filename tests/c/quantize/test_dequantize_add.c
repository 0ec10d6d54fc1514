/* rdl_dequantize_add, against rdl_dequantize and a plain loop. */
#include <fenv.h>
#include <math.h>

#include "packed.h"

enum { ROWS = 75, WIDTH = 3552, N = ROWS * WIDTH }; /* Enough for two threads. */

static const int64_t shape[] = {ROWS, WIDTH};
static float values[N], wanted[N], total[N];

static int64_t place(int64_t i, bool transposed) {
    return transposed ? i % WIDTH * ROWS + i / WIDTH : i;
}

static void check_sums(rdl_context *context, const char *text, rdl_layout layout, bool transposed) {
    set_case(text);
    rdl_scheme *scheme = parse_scheme(text);
    const rdl_tensor x = {values, RDL_FLOAT32, 2, shape, NULL};
    rdl_quantized packed = allocate_packed(scheme, &x, layout);
    EXPECT_OK(rdl_quantize(context, &x, &packed, NULL));
    EXPECT_OK(rdl_dequantize(context, &packed, &(rdl_tensor){wanted, RDL_FLOAT32, 2, shape, NULL}));
    fill_values(total, N, 2);
    total[0] = -NAN;
    const float alpha = -1.0F / 3, beta = 0.7F;
    for (int64_t i = 0; i < N; i++) {
        const float sum = alpha * wanted[i] + beta * total[place(i, transposed)];
        wanted[i] = isnan(sum) ? NAN : sum;
    }
    const int64_t strides[] = {sizeof(float), ROWS * sizeof(float)};
    const rdl_tensor sums = {total, RDL_FLOAT32, 2, shape, transposed ? strides : NULL};
    set_float_controls(FE_UPWARD, true);
    EXPECT_OK(rdl_dequantize_add(context, &packed, alpha, beta, &sums));
    set_float_controls(FE_TONEAREST, false);
    for (int64_t i = 0; i < N; i++)
        EXPECT(same_bytes(&total[place(i, transposed)], &wanted[i], sizeof(float)));
    free_packed(&packed);
    rdl_scheme_free(scheme);
}

static void check_refusals(void) {
    rdl_scheme *scheme = parse_scheme("fp32");
    rdl_tensor sums = {total, RDL_FLOAT32, 1, shape, NULL};
    rdl_quantized packed = allocate_packed(scheme, &sums, RDL_LAYOUT_NATIVE);
    EXPECT_INVALID(rdl_dequantize_add(NULL, NULL, 1, 1, &sums), "quantized");
    EXPECT_INVALID(rdl_dequantize_add(NULL, &packed, 1, 1, NULL), "total");
    sums.dtype = RDL_FLOAT16;
    EXPECT_INVALID(rdl_dequantize_add(NULL, &packed, 1, 1, &sums), "must be float32");
    sums = (rdl_tensor){total, RDL_FLOAT32, 2, shape, NULL};
    EXPECT_INVALID(rdl_dequantize_add(NULL, &packed, 1, 1, &sums), "shape");
    sums = (rdl_tensor){packed.codes.data, RDL_FLOAT32, 1, shape, NULL};
    EXPECT_INVALID(rdl_dequantize_add(NULL, &packed, 1, 1, &sums), "overlaps");
    EXPECT(is_packed_untouched(&packed));
    free_packed(&packed);
    rdl_scheme_free(scheme);
}

int main(void) {
    fill_values(values, N, 1);
    rdl_context *context = create_context((rdl_context_options){.num_threads = 2});
    check_sums(context, "bf16", RDL_LAYOUT_NATIVE, false);
    check_sums(context, "uint3:group=7x100", RDL_LAYOUT_NATIVE, true);
    check_sums(context, "nvfp4", RDL_LAYOUT_NATIVE, false);
    check_sums(context, "q4_0", RDL_LAYOUT_GGUF, false);
    check_sums(context, "nf4", RDL_LAYOUT_BITSANDBYTES, false);
    rdl_context_free(context);
    check_refusals();
    return 0;
}
