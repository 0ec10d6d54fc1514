#define LANE_BITS 32
#include "lanes/dot_neon.h"

#include "kernels/isa/matmul_table.h"

const rdl_product_kernels rdl_products_neon = PRODUCT_TABLE;
