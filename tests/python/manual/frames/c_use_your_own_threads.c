#include "frame.h"

#include "block.c"

enum { COUNT = 1 << 20 }; /* Enough to be shared out. */

int main(void) {
    static float values[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = 0.3f;
    const rdl_tensor x = FLOATS(values, COUNT);
    rdl_context *context = NULL;
    rdl_scheme *scheme = NULL;
    assert(rdl_context_create(&options, &context) == RDL_OK);
    assert(rdl_set_num_threads(context, 2) == RDL_OK);
    assert(rdl_scheme_parse("e4m3", &scheme) == RDL_OK);
    assert(rdl_round(context, scheme, &x, &x, NULL) == RDL_OK);
    for (int i = 0; i < COUNT; i++)
        assert(values[i] == 0.3125f);
}
