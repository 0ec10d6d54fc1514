/* Classifies a binary PGM or PPM image with an exported int8 model, and prints the best classes.
 *
 *     model.export_c("exported")                                            (in Python, once)
 *     cc classify.c exported/model.c -Iexported $(pkg-config --cflags --libs roundel) -o classify
 *     ./classify exported/model.rdl shoe.pgm 0.286 0.353
 *
 * Pixels are scaled to 0..1. If the model was trained on (pixel - mean) / deviation, give the mean
 * and the deviation of each channel after the image. */
#include <ctype.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

_Static_assert(MODEL_INPUT_COUNT == 1 && MODEL_OUTPUT_COUNT == 1,
               "a classifier has one input and one output");

enum { SHOWN = 5, LARGEST_FIELD = 65535 };

static float pixels[MODEL_INPUT_0_SIZE], scores[MODEL_OUTPUT_0_SIZE];

static void check(const char *subject, const char *error) {
    if (!error) return;
    fprintf(stderr, "error: %s: %s\n", subject, error);
    exit(EXIT_FAILURE);
}

/* The next character of the header, in which a comment counts as the end of its line. */
static int header_character(FILE *file) {
    int c = fgetc(file);
    if (c == '#') {
        while (c != '\n' && c != '\r' && c != EOF)
            c = fgetc(file);
    }
    return c;
}

/* A number and the one space after it. 0 if there is none. */
static long header_field(FILE *file) {
    int c = header_character(file);
    while (isspace(c))
        c = header_character(file);
    long value = 0;
    for (; isdigit(c) && value <= LARGEST_FIELD; c = header_character(file))
        value = 10 * value + (c - '0');
    return isspace(c) && value <= LARGEST_FIELD ? value : 0;
}

/* The file has a pixel's channels side by side; the model takes one plane after another. */
static const char *read_image(FILE *file, const int64_t *shape) {
    static char message[128];
    const int kind = fgetc(file) == 'P' ? fgetc(file) : 0;
    const long channels = kind == '5' ? 1 : 3;
    const long width = header_field(file), height = header_field(file), white = header_field(file);
    if ((kind != '5' && kind != '6') || !width || !height || !white)
        return "not a binary PGM or PPM image";
    if (channels != shape[1] || height != shape[2] || width != shape[3]) {
        snprintf(message, sizeof message,
                 "its width, height and channels are %ldx%ldx%ld, but the model takes %ldx%ldx%ld",
                 width, height, channels, (long)shape[3], (long)shape[2], (long)shape[1]);
        return message;
    }
    for (long index = 0; index < MODEL_INPUT_0_SIZE; index++) {
        const int high = white > 255 ? fgetc(file) : 0, low = fgetc(file);
        if (low == EOF) return "the image is cut short";
        pixels[index % channels * width * height + index / channels] =
            (float)(256 * high + low) / (float)white;
    }
    return NULL;
}

static float number(const char *text) {
    char *end = NULL;
    const float value = strtof(text, &end);
    if (end == text || *end || !isfinite(value)) check(text, "not a finite number");
    return value;
}

static void normalize(char **arguments, int64_t channels) {
    const int64_t plane = MODEL_INPUT_0_SIZE / channels;
    for (int64_t channel = 0; channel < channels; channel++, arguments += 2) {
        const float mean = number(arguments[0]), deviation = number(arguments[1]);
        if (deviation <= 0) check(arguments[1], "a deviation must be above 0");
        for (int64_t index = channel * plane; index < (channel + 1) * plane; index++)
            pixels[index] = (pixels[index] - mean) / deviation;
    }
}

static void print_best(void) {
    for (int place = 0; place < SHOWN && place < MODEL_OUTPUT_0_SIZE; place++) {
        int best = 0;
        for (int index = 1; index < MODEL_OUTPUT_0_SIZE; index++) {
            if (scores[index] > scores[best]) best = index;
        }
        printf("class %d: %.9g\n", best, (double)scores[best]);
        scores[best] = -INFINITY;
    }
}

int main(int argc, char **argv) {
    const int64_t *shape = model_inputs[0].shape;
    if (model_inputs[0].rank != 4) check("model.h", "the input is not a batch of images");
    if (argc != 3 && argc != 3 + 2 * shape[1]) {
        fputs("usage: classify WEIGHTS IMAGE [MEAN DEVIATION, for each channel]\n", stderr);
        return 2;
    }
    FILE *file = fopen(argv[2], "rb");
    check(argv[2], file ? read_image(file, shape) : strerror(errno));
    fclose(file);
    if (argc > 3) normalize(argv + 3, shape[1]);

    rdl_runner *runner = NULL;
    check(argv[1], model_open(argv[1], NULL, &runner));
    check(argv[2], model_run(runner, 1, pixels, scores));
    rdl_runner_free(runner);
    print_best();
    return EXIT_SUCCESS;
}
