#include "frame.h"

int main(void) {
#include "block.c"
    float value = 0.3f;
    const rdl_tensor x = FLOATS(&value, 1);
    rdl_scheme *scheme = NULL;
    assert(rdl_scheme_parse("e4m3:rounding=stochastic", &scheme) == RDL_OK);
    assert(rdl_round(NULL, scheme, &x, &x, &options) == RDL_OK);
    assert(value == 0.28125f || value == 0.3125f);
}
