#include "format/block_layouts.h"

#include "format/resolve.h"

/* clang-format off */
#define SCALE_FP16 {RDL_PART_SCALES, .bits = 16}
#define SCALE_E8M0 {RDL_PART_SCALES, .bits = 8}
/* GGUF adds a minimum where we subtract an offset. */
#define MINIMUM_FP16 {RDL_PART_OFFSETS, .bits = 16, .flip = 0x8000}
#define BYTES {RDL_PART_CODES, .bits = 8}
/* GGUF stores a signed code of under 8 bits with half its range added, which flips its top bit. */
#define NIBBLES(top) {RDL_PART_CODES, .bits = 4, .stride = 16, .flip = (top)}
#define FIFTH_BITS(top) {RDL_PART_CODES, .bits = 1, .stride = 1, .shift = 4, .flip = (top)}
#define CODES(width, step, low, top) {RDL_PART_CODES, width, step, low, .flip = (top)}
#define SCALES(width, step, low, top) {RDL_PART_SCALES, width, step, low, .flip = (top)}
#define OUTER_FP16 {RDL_PART_OUTER_SCALES, .bits = 16}
#define OUTER_OFFSET_FP16 {RDL_PART_OUTER_OFFSETS, .bits = 16}
/* The first four of eight 6-bit codes, under the top bits of the last four. */
#define SIX_BITS(part) {part, .bits = 6, .count = 4}, \
                       {part, .bits = 2, .shift = 4, .first = 4, .count = 4, .place = 6}
#define SIDE_BY_SIDE(start, number) \
    {RDL_PART_SCALES, .bits = 4, .first = (start), .count = (number)}, \
    {RDL_PART_OFFSETS, .bits = 4, .first = (start), .count = (number), .place = 4}
#define K_HEAD OUTER_FP16, OUTER_OFFSET_FP16, SIX_BITS(RDL_PART_SCALES), \
               SIX_BITS(RDL_PART_OFFSETS), SIDE_BY_SIDE(4, 4)

const rdl_block_layout rdl_block_layouts[] = {
    {"q8_0",  32, {SCALE_FP16, BYTES}},
    {"q5_1",  32, {SCALE_FP16, MINIMUM_FP16, FIFTH_BITS(0), NIBBLES(0)}},
    {"q5_0",  32, {SCALE_FP16, FIFTH_BITS(1), NIBBLES(0)}},
    {"q4_1",  32, {SCALE_FP16, MINIMUM_FP16, NIBBLES(0)}},
    {"q4_0",  32, {SCALE_FP16, NIBBLES(8)}},
    {"mxfp4", 32, {SCALE_E8M0, NIBBLES(0)}},
    {"q6_k", 256, {CODES(4, 64, 0, 0), CODES(2, 32, 4, 2), SCALES(8, 0, 0, 0), OUTER_FP16}},
    {"q5_k", 256, {K_HEAD, CODES(1, 32, 4, 0), CODES(4, 32, 0, 0)}},
    {"q4_k", 256, {K_HEAD, CODES(4, 32, 0, 0)}},
    {"q3_k", 256, {CODES(1, 32, 2, 1), CODES(2, 32, 0, 0), SCALES(4, 8, 0, 0), SCALES(2, 4, 4, 2),
                   OUTER_FP16}},
    {"q2_k", 256, {SIDE_BY_SIDE(0, 16), CODES(2, 32, 0, 0), OUTER_FP16, OUTER_OFFSET_FP16}},
    {"iq4_nl", 32, {SCALE_FP16, NIBBLES(0)}},
    {"iq4_xs", 256, {OUTER_FP16, SCALES(2, 1, 4, 2), SCALES(4, 1, 0, 0), NIBBLES(0)}},
    {0},
};
/* clang-format on */

/* Whether the same codes mean the same values, however each scheme would choose them. */
static bool decode_alike(const rdl_scheme *a, const rdl_scheme *b) {
    if (!a || !b) return a == b;
    return rdl_elements_decode_alike(&a->cast.element, &b->cast.element) &&
           rdl_groups_equal(a->group, b->group) && a->fixed_scale == b->fixed_scale &&
           a->fixed_zero_point == b->fixed_zero_point &&
           rdl_scheme_stores_zero_points(a) == rdl_scheme_stores_zero_points(b) &&
           decode_alike(a->scale_format, b->scale_format) &&
           decode_alike(a->offset_format, b->offset_format);
}

const rdl_block_layout *rdl_block_layout_for(const rdl_scheme *scheme) {
    if (scheme->group.kind != RDL_GROUP_RUN) return NULL;
    for (const rdl_block_layout *layout = rdl_block_layouts; layout->name; layout++) {
        if (layout->values % scheme->group.length != 0) continue; /* Saves parsing the preset. */
        rdl_settings settings;
        rdl_resolved preset;
        if (rdl_settings_parse(rdl_text_of(layout->name), &settings) == RDL_OK &&
            rdl_resolve(&settings, &preset) == RDL_OK && decode_alike(preset.levels, scheme)) {
            return layout;
        }
    }
    return NULL;
}
