/* Backends, thread counts, the order of tasks and the caller's floating-point flags change no bit.
 */
#include <fenv.h>
#include <stdlib.h>

#include "packed.h"

/* Enough work for five threads, with rows that end inside a group and inside a byte. */
enum { ROWS = 661, COLUMNS = 997, SIZE = ROWS * COLUMNS };

static const int64_t shape[] = {ROWS, COLUMNS};
static float input[SIZE];
static const rdl_tensor x = {input, RDL_FLOAT32, 2, shape, NULL};

typedef struct results {
    float rounded[SIZE];
    rdl_quantized packed;
    rdl_difference difference;
} results;

static results wanted, actual;
static float decoded[SIZE];

static void compute(rdl_context *context, const rdl_scheme *scheme, results *into) {
    const rdl_round_options options = {sizeof options, .seed = 1, .stream = 2, .offset = 3};
    const rdl_tensor rounded = {into->rounded, RDL_FLOAT32, 2, shape, NULL};
    const rdl_tensor out = {decoded, RDL_FLOAT32, 2, shape, NULL};
    into->packed = allocate_packed(scheme, &x, RDL_LAYOUT_NATIVE);
    into->difference = (rdl_difference){.struct_size = sizeof into->difference};
    EXPECT_OK(rdl_round(context, scheme, &x, &rounded, &options));
    EXPECT_OK(rdl_quantize(context, &x, &into->packed, &options));
    EXPECT_OK(rdl_dequantize(context, &into->packed, &out));
    EXPECT_OK(rdl_compare(context, &x, &out, &into->difference));
    EXPECT(same_bytes(decoded, into->rounded, sizeof decoded));
}

static void expect_same_results(const rdl_scheme *scheme, rdl_context_options options) {
    rdl_context *context = create_context(options);
    compute(context, scheme, &actual);
    EXPECT(same_bytes(actual.rounded, wanted.rounded, sizeof wanted.rounded));
    EXPECT(same_packed(&actual.packed, &wanted.packed));
    EXPECT(actual.difference.signal == wanted.difference.signal);
    EXPECT(actual.difference.noise == wanted.difference.noise);
    EXPECT(actual.difference.max_error == wanted.difference.max_error);
    free_packed(&actual.packed);
    rdl_context_free(context);
}

/* Returns how many tasks reached the hook. */
static int check_scheme(const char *text, int rounding_mode) {
    rdl_scheme *scheme = parse_scheme(text);
    rdl_context *plain =
        create_context((rdl_context_options){.backend = "scalar", .num_threads = 1});
    compute(plain, scheme, &wanted);
    rdl_context_free(plain);

    for (int threads = 2; threads <= 5; threads++) {
        expect_same_results(scheme, (rdl_context_options){.num_threads = threads});
    }
    int tasks = 0;
    set_float_controls(rounding_mode, true);
    expect_same_results(scheme, (rdl_context_options){.num_threads = 1});
    expect_same_results(scheme, (rdl_context_options){.num_threads = 7,
                                                      .parallel_for = run_in_reverse,
                                                      .parallel_for_user = &tasks});
    EXPECT(has_float_controls(rounding_mode, true));
    set_float_controls(FE_TONEAREST, false);

    free_packed(&wanted.packed);
    rdl_scheme_free(scheme);
    return tasks;
}

int main(void) {
    static const char *const texts[] = {"bf16:rounding=stochastic",
                                        "int8",
                                        "nvfp4",
                                        "uint3:group=flat50",
                                        "e3m2:group=axis1,scale=pow2",
                                        "int5:group=8x24,scale_format=(uint6:group=4)",
                                        "int8:scale=1e-40"};
    const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
    fill_values(input, SIZE, 1);
    for (size_t i = 0; i < COUNT(texts); i++) {
        EXPECT(check_scheme(texts[i], modes[i % COUNT(modes)]) > 1);
    }
    return EXIT_SUCCESS;
}
