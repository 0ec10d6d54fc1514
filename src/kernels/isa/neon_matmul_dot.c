#define LANE_BITS 32
#define LANES_DOT
#include "lanes/dot_neon.h"

#include "kernels/isa/matmul_table.h"

const rdl_product_kernels rdl_products_neon_dot = PRODUCT_TABLE;
