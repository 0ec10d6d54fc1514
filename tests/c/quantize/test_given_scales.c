/* Choosing scales apart from applying them. The Python suite compares the codes with the oracle's.
 */
#include <math.h>

#include "packed.h"

enum { ROWS = 75, WIDTH = 3584, N = ROWS * WIDTH }; /* Enough for two threads. */

static const int64_t shape[] = {ROWS, WIDTH};
static float values[N];
static const rdl_tensor x = {values, RDL_FLOAT32, 2, shape, NULL};
static const rdl_round_options keep = {sizeof keep, .keep_scales = true};

static void check_two_steps(rdl_context *context, const char *text, rdl_layout layout) {
    set_case(text);
    rdl_scheme *scheme = parse_scheme(text);
    rdl_quantized at_once = allocate_packed(scheme, &x, layout);
    rdl_quantized in_steps = allocate_packed(scheme, &x, layout);
    EXPECT_OK(rdl_quantize(context, &x, &at_once, NULL));
    EXPECT_OK(rdl_choose_scales(context, &x, &in_steps));
    if (layout != RDL_LAYOUT_GGUF) EXPECT(is_untouched(in_steps.codes.data, in_steps.codes.size));
    EXPECT_OK(rdl_quantize(context, &x, &in_steps, &keep));
    EXPECT(same_packed(&at_once, &in_steps));
    free_packed(&at_once);
    free_packed(&in_steps);
    rdl_scheme_free(scheme);
}

static void check_refusals(void) {
    rdl_scheme *scheme = parse_scheme("int8:group=row");
    rdl_quantized packed = allocate_packed(scheme, &x, RDL_LAYOUT_NATIVE);
    EXPECT_INVALID(rdl_round(NULL, scheme, &x, &x, &keep), "keep_scales");
    EXPECT_INVALID(rdl_choose_scales(NULL, NULL, &packed), "x");
    values[WIDTH + 2] = INFINITY;
    EXPECT_FAILS(rdl_quantize(NULL, &x, &packed, &keep), RDL_UNREPRESENTABLE, "[1, 2] is infinite");
    EXPECT(is_packed_untouched(&packed));

    EXPECT(rdl_quantized_buffer(&packed, RDL_PART_OFFSETS) == &packed.offsets);
    EXPECT(!rdl_quantized_buffer(&packed, (rdl_part)(RDL_PART_OUTER_OFFSETS + 1)));
    packed.struct_size = offsetof(rdl_quantized, offsets);
    EXPECT(!rdl_quantized_buffer(&packed, RDL_PART_OFFSETS));
    free_packed(&packed);
    rdl_scheme_free(scheme);
}

int main(void) {
    fill_values(values, N, 1);
    rdl_context *context = create_context((rdl_context_options){.num_threads = 2});
    check_two_steps(context, "int8:group=row", RDL_LAYOUT_NATIVE);
    check_two_steps(context, "uint3:group=7x100", RDL_LAYOUT_NATIVE);
    check_two_steps(context, "uint5:group=axis1,scale=range", RDL_LAYOUT_NATIVE);
    check_two_steps(context, "int4:group=32,scale=mse", RDL_LAYOUT_NATIVE);
    check_two_steps(context, "nvfp4", RDL_LAYOUT_NATIVE);
    check_two_steps(context, "e4m3:scale=0.5", RDL_LAYOUT_NATIVE);
    check_two_steps(context, "q5_1:scale_use=stored", RDL_LAYOUT_GGUF);
    check_two_steps(context, "q4_k", RDL_LAYOUT_NATIVE);
    check_two_steps(context, "q2_k", RDL_LAYOUT_GGUF);
    check_two_steps(context, "q6_k", RDL_LAYOUT_GGUF);
    check_two_steps(context, "nf4", RDL_LAYOUT_BITSANDBYTES);
    rdl_context_free(context);
    check_refusals();
    return 0;
}
