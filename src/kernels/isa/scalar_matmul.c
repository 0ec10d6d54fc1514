#define LANE_BITS 32
#include "lanes/dot_scalar.h"

#include "kernels/isa/matmul_table.h"

const rdl_product_kernels rdl_products_scalar = PRODUCT_TABLE;
