#include "format/entries.h"

#include <float.h>
#include <math.h>
#include <stdio.h>

#include "format/number.h"

/* The quantiles of a normal distribution that QLoRA (Dettmers et al., 2023) lists. */
static const float nf4[16] = {-0x1p+0F,        -0x1.647362p-1F, -0x1.0cd66p-1F,  -0x1.94654p-2F,
                              -0x1.23449ap-2F, -0x1.7a6a7ep-3F, -0x1.74f0e2p-4F, 0.0F,
                              0x1.45f5fep-4F,  0x1.4995c6p-3F,  0x1.f809bap-3F,  0x1.5a0674p-2F,
                              0x1.c3497p-2F,   0x1.200f56p-1F,  0x1.722766p-1F,  0x1p+0F};

static const float fp4_magnitudes[8] = {0.0F,     1.0F / 192, 2.0F / 3, 1.0F,
                                        1.0F / 3, 1.0F / 2,   1.0F / 6, 1.0F / 4};

/* Of equal cells of [0.1, 1], rounded as torch.linspace does: once, from the nearer end. */
static float cell_edge(int edge, int cells) {
    const double step = (1 - 0.1F) / (float)cells;
    return (float)(edge < (cells + 1) / 2 ? (double)0.1F + step * edge : 1 - step * (cells - edge));
}

/* Seven decades, each with twice the cells of the one below, and an entry at each cell's centre. */
static void fill_dynamic(float *values, bool is_signed) {
    static const float decades[] = {1e-6F, 1e-5F, 1e-4F, 1e-3F, 1e-2F, 1e-1F, 1.0F};
    const int zero = is_signed ? RDL_MAX_TABLE / 2 - 1 : 0;
    int steps = 0;
    for (int decade = 0, cells = is_signed ? 1 : 2; decade < 7; decade++, cells *= 2) {
        for (int cell = 0; cell < cells; cell++) {
            const float centre = (cell_edge(cell, cells) + cell_edge(cell + 1, cells)) / 2;
            steps++;
            values[zero + steps] = centre * decades[decade];
            if (is_signed) values[zero - steps] = -values[zero + steps];
        }
    }
    values[zero] = 0;
    values[RDL_MAX_TABLE - 1] = 1;
}

static void fill_named(rdl_named_table table, rdl_entries *entries) {
    entries->count = table < RDL_TABLE_NF4 ? RDL_MAX_TABLE : 16;
    switch (table) {
    case RDL_TABLE_DYNAMIC8: fill_dynamic(entries->values, true); break;
    case RDL_TABLE_UDYNAMIC8: fill_dynamic(entries->values, false); break;
    case RDL_TABLE_NF4: memcpy(entries->values, nf4, sizeof nf4); break;
    case RDL_TABLE_BNB_FP4:
        for (int i = 0; i < 8; i++) {
            entries->values[i] = fp4_magnitudes[i];
            entries->values[8 + i] = 0 - fp4_magnitudes[i];
        }
        break;
    }
}

static void read_list(rdl_reader *reader, rdl_text list, rdl_entries *entries) {
    for (entries->count = 0; list.start && reader->status == RDL_OK; entries->count++) {
        const rdl_text item = rdl_text_cut(&list, ',');
        float value;
        if (entries->count == RDL_MAX_TABLE) {
            rdl_reader_refuse(reader, RDL_KEY_TABLE, "has more than %d entries", RDL_MAX_TABLE);
        } else if (!rdl_parse_float(item, &value) || fabsf(value) > FLT_MAX) {
            rdl_reader_refuse(reader, RDL_KEY_TABLE,
                              "has %s as entry %d; each must be a number that is finite in float32",
                              rdl_text_quote(item).text, entries->count);
        } else {
            entries->values[entries->count] = value + 0; /* -0 becomes +0. */
        }
    }
}

/* Only the step across zero can exceed the largest float32. */
static void check_values(rdl_reader *reader, const rdl_entries *entries) {
    float below = -INFINITY, above = INFINITY;
    bool all_zero = true;
    for (int i = 0; i < entries->count; i++) {
        const float value = entries->values[i];
        if (value <= 0 && value > below) below = value;
        if (value >= 0 && value < above) above = value;
        all_zero &= value == 0;
    }
    if (all_zero) rdl_reader_refuse(reader, RDL_KEY_TABLE, "needs an entry that is not zero");
    if (isfinite(below) && isfinite(above) && (double)above - (double)below > FLT_MAX) {
        rdl_reader_refuse(reader, RDL_KEY_TABLE,
                          "has neighbours that lie further apart than the largest float32");
    }
}

void rdl_entries_read(rdl_reader *reader, rdl_entries *entries) {
    rdl_text text = reader->settings->values[RDL_KEY_TABLE];
    const int named = rdl_text_find(text, rdl_table_words);
    if (named >= 0) {
        fill_named((rdl_named_table)named, entries);
        return;
    }
    if (!text.start) {
        if (reader->status == RDL_OK) {
            reader->status = RDL_INVALID("'codebook' needs the key table, as in table=(-1,0,1)");
        }
    } else if (!rdl_text_unwrap(&text)) {
        rdl_reader_refuse(reader, RDL_KEY_TABLE,
                          "must be a list in parentheses, as in (-1,0,1), or a name such as nf4");
    } else {
        read_list(reader, text, entries);
    }
    if (reader->status == RDL_OK) check_values(reader, entries);
    if (reader->status != RDL_OK) *entries = (rdl_entries){1, {1}};
}

void rdl_entries_print(const rdl_entries *entries, char text[RDL_ENTRIES_TEXT_SIZE]) {
    for (int table = 0; rdl_table_words[table]; table++) {
        rdl_entries named;
        fill_named((rdl_named_table)table, &named);
        if (!rdl_entries_equal(entries, &named)) continue;
        snprintf(text, RDL_ENTRIES_TEXT_SIZE, "%s", rdl_table_words[table]);
        return;
    }
    size_t used = 0;
    for (int i = 0; i < entries->count; i++) {
        char number[RDL_NUMBER_TEXT_SIZE];
        rdl_print_float(entries->values[i], number);
        used += (size_t)snprintf(text + used, RDL_ENTRIES_TEXT_SIZE - used, "%c%s%s", i ? ',' : '(',
                                 number, i + 1 < entries->count ? "" : ")");
    }
}
