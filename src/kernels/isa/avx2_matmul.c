#define LANE_BITS 32
#include "lanes/dot_avx2.h"

#include "kernels/isa/matmul_table.h"

const rdl_product_kernels rdl_products_avx2 = PRODUCT_TABLE;
