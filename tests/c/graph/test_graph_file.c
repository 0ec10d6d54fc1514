/* Converted graphs as bytes. */

#include <string.h>

#include "graph_building.h"

typedef struct file {
    uint8_t bytes[4096];
    size_t size;
} file;

static file saved(const rdl_graph *converted) {
    file f = {0};
    EXPECT_OK(rdl_graph_save(converted, f.bytes, sizeof f.bytes, &f.size));
    return f;
}

static rdl_status try_load(const file *f, size_t size) {
    rdl_graph *loaded = NULL;
    const rdl_status status = rdl_graph_load(f->bytes, size, &loaded);
    EXPECT((status == RDL_OK) == (loaded != NULL));
    rdl_graph_free(loaded);
    return status;
}

static void mend_checksum(file *f) {
    uint32_t crc = UINT32_MAX;
    for (size_t bit = 0; bit < 8 * (f->size - 4); bit++)
        crc = crc >> 1 ^ ((crc ^ (uint32_t)f->bytes[bit / 8] >> bit % 8) & 1 ? 0xEDB88320u : 0);
    for (size_t i = 0; i < 4; i++)
        f->bytes[f->size - 4 + i] = (uint8_t)(~crc >> 8 * i);
}

static rdl_status load_edited(file f, size_t place, uint8_t value) {
    f.bytes[place] = value;
    mend_checksum(&f);
    return try_load(&f, f.size);
}

#define I32(n) (uint8_t)(n), (n) < 0 ? 255 : 0, (n) < 0 ? 255 : 0, (n) < 0 ? 255 : 0
#define I64(n) I32(n), I32(0)
#define ONE 0, 0, 0x80, 0x3F

/* Written from docs/reference/files.md. Files of version 1 must go on loading. */
static void test_layout(void) {
    // clang-format off
    file f = {{
        0x89, 'R', 'D', 'L', 'I', '8', '\r', '\n', I32(1), I32(5), 0x35, 1, 0, 0, I32(0),
        /* At 24 */ 0, 0, 0, I64(2), 'x', I32(0), I32(1), I32(0), I32(0), I32(0),
        I32(3), I64(1), I64(2), I64(4), I64(0), I64(0), I64(0),
        /* At 108 */ 21, 0, 0, I64(2), 'x', I32(1), I32(0), I32(0), I32(0), I32(1),
        ONE, I32(0), I32(-127), I32(127),
        /* At 156 */ 3, 1, 1, I64(0), I32(1), I32(1), I32(2), I32(2), I32(3), I32(3), I32(2),
        I64(1), I64(1), ONE, I32(7), I32(0), I32(255), ONE, I32(-5), 1, 2, 3, 127,
        /* At 239 */ 22, 0, 1, I64(0), I32(1), I32(2), I32(0), I32(3), I32(3),
        /* At 270 */ 1, 0, 1, I64(0), I32(1), I32(3), I32(1), I32(5), I32(5), I32(4),
    }, 309};
    // clang-format on
    mend_checksum(&f);
    const int32_t y = ADD(LINEAR, FROM(fake(start_graph("layout"), signed_grid(1))), .channels = 1,
                          .weights = FLOATS(1, 2, 3, 127), .bias = FLOATS(-5));
    output(fake(relu(y), (rdl_grid){1, 7, 0, 255}));
    prepare(false);
    convert(NULL);
    const file ours = saved(graph);
    EXPECT_OK(try_load(&f, f.size));
    f.bytes[8] = 2;
    mend_checksum(&f);
    EXPECT(ours.size == f.size && same_bytes(ours.bytes, f.bytes, f.size));

    EXPECT_INVALID(load_edited(f, 0, 'P'), "not an int8 model");
    EXPECT_INVALID(load_edited(f, 8, 3), "version 3");
    EXPECT_INVALID(load_edited(f, 12, 4), "after its last node");
    EXPECT_INVALID(load_edited(f, 12, 6), "node 5: it runs past the end");
    EXPECT_INVALID(load_edited(f, 15, 1), "at most 262144");
    EXPECT_INVALID(load_edited(f, 35, 0), "zero byte");
    EXPECT_INVALID(load_edited(f, 35, 0xFF), "UTF-8");
    EXPECT_INVALID(load_edited(f, 108, RDL_OP_FAKE_QUANTIZE), "no converted graph holds");
    EXPECT_INVALID(load_edited(f, 108, RDL_OP_RELU), "cannot read node 0 (input)");
    EXPECT_INVALID(load_edited(f, 109, 1), "cannot have function 1");
    EXPECT_INVALID(load_edited(f, 143, 0x7F), "scale is inf");
    EXPECT_INVALID(load_edited(f, 191, 1), "its leader is 1");
    EXPECT_INVALID(load_edited(f, 230, 0xBF), "weight_scales[0] is -1");
    EXPECT_INVALID(load_edited(f, 234, 0x7F), "could overflow");
    EXPECT_INVALID(load_edited(f, 285, 2), "cannot read node 2 (linear)");
    size_t size = 0;
    EXPECT_INVALID(rdl_graph_save(graph, f.bytes, f.size - 1, &size), "takes 309 bytes");
}

static bool negate(void *user, float *values, size_t count) {
    (void)user;
    for (size_t i = 0; i < count; i++)
        values[i] = -values[i];
    return true;
}

static void convert_every_operator(rdl_precision precision) {
    int32_t x = relu(sum(conv(start_graph("every operator")), 0));
    x = ADD(AVERAGE_POOL, FROM(concat(pool(x), 0)), .window = {3}, .pad_before = {1},
            .count_padding = true);
    x = ADD(MULTIPLY, FROM(x, unary(RDL_OP_GLOBAL_POOL, x)));
    x = ADD(SLICE, FROM(x), .axis = 2, .start = 1, .stop = 6, .step = 2);
    x = ADD(RESIZE, FROM(x), .rank = 3, .shape = {1, 2, 4});
    x = ADD(TABLE, FROM(ADD(TRANSPOSE, FROM(x), .order = {0, 2, 1})), .evaluate = negate);
    const rdl_instruction formula[] = {
        {0}, {RDL_PRIMITIVE_TANH, {0, 0}, 0}, {RDL_PRIMITIVE_ADD, {0, 1}, 0}};
    x = ADD(TABLE, FROM(x), .instructions = formula, .instruction_count = 3);
    x = ADD(LINEAR, FROM(x), .channels = 2, .weights = FLOATS(-1, 0.1f, 0.3f, -0.5f));
    x = fake(fake(ADD(SCALE, FROM(x), .factor = 0.5f), signed_grid(0.1f)), unsigned_grid(0.07f));
    output(ADD(RESHAPE, FROM(sum(x, unary(RDL_OP_RELU6, x))), .rank = 2, .shape = {1, 8}));
    prepare(false);
    rdl_range ranges[32];
    for (size_t i = 0; i < COUNT(ranges); i++)
        ranges[i] = (rdl_range){0, 10 + (float)i};
    rdl_precision precisions[32] = {0};
    for (int32_t i = 0; i < size_of(graph); i++)
        precisions[i] = node_at(graph, i).evaluate ? RDL_PRECISION_INT8 : precision;
    rdl_graph *converted = NULL;
    const rdl_conversion conversion = {sizeof conversion, precisions, NULL, false};
    EXPECT_OK(rdl_graph_convert_mixed(graph, ranges, &conversion, &converted));
    replace_graph(converted);
}

static const float sample[8] = {1, -2, 0.5f, 3, -1, 2, -3, 0};

static void test_round_trip(rdl_precision precision) {
    convert_every_operator(precision);
    const file f = saved(graph);
    float before[8], after[8];
    run_once(graph, sample, (float *[]){before});
    rdl_graph *loaded = NULL;
    EXPECT_OK(rdl_graph_load(f.bytes, f.size, &loaded));
    replace_graph(loaded);
    run_once(graph, sample, (float *[]){after});
    EXPECT(same_bytes(before, after, sizeof before) && before[0] != before[7]);
    const file again = saved(graph);
    EXPECT(again.size == f.size && same_bytes(again.bytes, f.bytes, f.size));
}

/* What passes the checksum is either refused or runs; the sanitizers watch both. */
static void test_damage(rdl_precision precision) {
    convert_every_operator(precision);
    const file whole = saved(graph);
    EXPECT_INVALID(try_load(&whole, whole.size + 1), "too long");
    uint64_t random = 1;
    size_t ran = 0;
    for (size_t place = 0; place < whole.size; place++) {
        EXPECT_INVALID(try_load(&whole, place), place < 8 ? "not an int8 model" : "cut short");
        for (int round = 0; round < 2; round++) {
            file f = whole;
            f.bytes[place] ^= (uint8_t)(round ? 1 : 1 + next_random(&random) % 255);
            EXPECT_INVALID(try_load(&f, f.size), place < 24 ? "" : "checksum");
            mend_checksum(&f);
            rdl_graph *loaded = NULL;
            if (rdl_graph_load(f.bytes, f.size, &loaded) != RDL_OK) continue;
            /* The last reshape pins the size of the output, but not of the input. */
            float y[8];
            if (node_at(loaded, 0).shape[2] == 4 &&
                try_run(loaded, sample, (float *[]){y}) != RDL_OK)
                EXPECT(precision != RDL_PRECISION_INT8 &&
                       strstr(rdl_last_error(), "computes a NaN"));
            ran++;
            rdl_graph_free(loaded);
        }
    }
    EXPECT(ran > 100 && ran < whole.size);
}

int main(void) {
    test_layout();
    for (rdl_precision precision = 0; precision <= RDL_PRECISION_FLOAT; precision++) {
        test_round_trip(precision);
        test_damage(precision);
    }
    rdl_graph_free(graph);
    return 0;
}
