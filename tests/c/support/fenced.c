#define _DEFAULT_SOURCE

#include "fenced.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MARGIN = 64 };

static struct mapping {
    char *start, *data;
    size_t length, size, slack;
} mappings[256];
static size_t used;

void *allocate_fenced(size_t size, size_t slack) {
    const size_t page = (size_t)sysconf(_SC_PAGESIZE), inside = MARGIN + size + slack;
    const size_t open = (inside + page - 1) / page * page;
    char *start =
        mmap(NULL, open + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(start != MAP_FAILED && used < COUNT(mappings));
    EXPECT(mprotect(start + open, page, PROT_NONE) == 0);
    memset(start + open - inside, UNTOUCHED, inside);
    mappings[used] = (struct mapping){start, start + open - size - slack, open + page, size, slack};
    return mappings[used++].data;
}

rdl_quantized fence_packed(const rdl_scheme *scheme, const int64_t shape[2], rdl_layout layout,
                           size_t slack) {
    rdl_quantized packed = {sizeof packed, scheme, layout, 2, .shape = shape};
    EXPECT_OK(rdl_quantized_sizes(&packed));
    rdl_buffer *buffer;
    for (rdl_part part = 0; (buffer = rdl_quantized_buffer(&packed, part)); part++) {
        if (buffer->size > 0) buffer->data = allocate_fenced(buffer->size, slack);
    }
    return packed;
}

void free_fenced(void) {
    while (used > 0) {
        const struct mapping last = mappings[--used];
        EXPECT(is_untouched(last.data - MARGIN, MARGIN));
        EXPECT(is_untouched(last.data + last.size, last.slack));
        EXPECT(munmap(last.start, last.length) == 0);
    }
}
