/* From the codes of weights to their elements, in registers. */
#ifndef RDL_KERNELS_MATMUL_ELEMENTS_H
#define RDL_KERNELS_MATMUL_ELEMENTS_H

#include "kernels/matmul/matmul.h"
#include "math/dtype.h"

enum { VECTOR = sizeof(vbits) };

typedef uint8_t vbytes __attribute__((vector_size(VECTOR)));
typedef int16_t vshorts __attribute__((vector_size(VECTOR)));

#define EVERY_BYTE 0x01010101U
#define NIBBLES 0x0F0F0F0FU

/* Left to itself, gcc reorders a chain of integer sums into a tree, and runs out of registers. */
#if defined(LANES_SUM_PAIRS) && defined(__AVX2__)
#define KEEP_IN_REGISTER(sum) __asm__("" : "+v"(sum))
#else
#define KEEP_IN_REGISTER(sum) (void)0
#endif

typedef struct format_constants {
    rdl_row_format format;
    nibble_table nibbles;
    /* FLOAT8. Adding `headroom` to a magnitude sets its top bit if the code is special. */
    word headroom;
    int half_shift;
    int16_t half_mask;
    float half_unit;
} format_constants;

LANE_INLINE format_constants format_prepare(const rdl_row_format *format, rdl_row_form form) {
    format_constants c = {.format = *format};
    if (form == RDL_FORM_NIBBLES) c.nibbles = v_nibble_table(format->values);
    if (form == RDL_FORM_FLOAT8) {
        const rdl_element *element = format->element;
        c.half_shift = element->man - 2;
        c.half_mask = (int16_t)(INT16_MIN | 0x7F00 >> c.half_shift);
        c.half_unit = (float)(element->min_normal * 0x1p14);
        c.headroom = (word)(0x7F - element->max_code) * EVERY_BYTE;
    }
    return c;
}

/* A code's fields, moved to their places in a float16, give its value over `half_unit`. The codes
 * are in the high byte of each 16 bits. */
LANE_INLINE void store_halves(const format_constants *c, vbits codes, uint16_t *halves) {
    vshorts fields;
    memcpy(&fields, &codes, VECTOR);
    fields = fields >> c->half_shift & c->half_mask;
    memcpy(halves, &fields, VECTOR);
}

static __attribute__((noinline)) void mend_specials(const rdl_element *element, uint16_t *halves,
                                                    int count) {
    for (int i = 0; i < count; i++) {
        const uint32_t magnitude = (halves[i] & 0x7FFFU) >> (10 - element->man);
        if (magnitude > element->max_code)
            halves[i] = magnitude == element->inf_code ? (halves[i] & 0x8000) | 0x7C00 : 0x7E00;
    }
}

/* Makes the halves of `count` vectors of codes right for infinities and NaNs too. */
LANE_INLINE void finish_halves(const format_constants *c, const vbits *codes, int count,
                               uint16_t *halves) {
    vbits raised = v_splat_bits(0);
    UNROLLED for (int i = 0; i < count; i++) raised |=
        (codes[i] & (0x7F * EVERY_BYTE)) + c->headroom;
    if (__builtin_expect(v_any_byte(raised), 0))
        mend_specials(c->format.element, halves, count * VECTOR);
    /* Converting from memory is cheaper than extracting. */
    __asm__ volatile("" : : "r"(halves) : "memory");
}

#endif
