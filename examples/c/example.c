/* Packs a small matrix under a scheme (the first argument, or mxfp4) and decodes it again. */
#include <roundel/roundel.h>
#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 4, COLUMNS = 64, COUNT = ROWS * COLUMNS };

static void check(rdl_status status) {
    if (status == RDL_OK) return;
    fprintf(stderr, "error: %s\n", rdl_last_error());
    exit(EXIT_FAILURE);
}

/* The caller owns the buffers of a packed tensor. Those that it lacks have a size of 0. */
static size_t allocate(rdl_quantized *packed) {
    check(rdl_quantized_sizes(packed));
    size_t size = 0;
    rdl_buffer *buffer;
    for (rdl_part part = 0; (buffer = rdl_quantized_buffer(packed, part)); part++) {
        if (buffer->size > 0 && !(buffer->data = malloc(buffer->size))) {
            fputs("error: out of memory\n", stderr);
            exit(EXIT_FAILURE);
        }
        size += buffer->size;
    }
    return size;
}

static void release(rdl_quantized *packed) {
    rdl_buffer *buffer;
    for (rdl_part part = 0; (buffer = rdl_quantized_buffer(packed, part)); part++)
        free(buffer->data);
}

int main(int argc, char **argv) {
    float weights[COUNT];
    float decoded[COUNT];
    for (int i = 0; i < COUNT; i++)
        weights[i] = (float)(i * 37 % 101 - 50) / 64;
    const int64_t shape[] = {ROWS, COLUMNS};
    const rdl_tensor x = {.data = weights, .dtype = RDL_FLOAT32, .rank = 2, .shape = shape};
    const rdl_tensor y = {.data = decoded, .dtype = RDL_FLOAT32, .rank = 2, .shape = shape};

    rdl_scheme *scheme = NULL;
    check(rdl_scheme_parse(argc > 1 ? argv[1] : "mxfp4", &scheme));

    rdl_quantized packed = {
        .struct_size = sizeof packed, .scheme = scheme, .rank = 2, .shape = shape};
    const size_t size = allocate(&packed);
    check(rdl_quantize(NULL, &x, &packed, NULL));
    check(rdl_dequantize(NULL, &packed, &y));

    rdl_difference difference = {.struct_size = sizeof difference};
    check(rdl_compare(NULL, &x, &y, &difference));
    printf("%s: %d values in %zu bytes, largest error %g\n", rdl_scheme_text(scheme), COUNT, size,
           difference.max_error);

    release(&packed);
    rdl_scheme_free(scheme);
    return EXIT_SUCCESS;
}
