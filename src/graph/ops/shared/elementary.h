/* Elementary functions with the same bits under every libm: they call only what IEEE 754 defines
 * exactly. They are meant for float32 arguments and results, and err by far less than its steps. */
#ifndef RDL_GRAPH_OPS_SHARED_ELEMENTARY_H
#define RDL_GRAPH_OPS_SHARED_ELEMENTARY_H

double rdl_exp(double x);
double rdl_log(double x);
double rdl_power(double x, double y);
double rdl_tanh(double x);
double rdl_erf(double x);
double rdl_softplus(double x);
double rdl_sin(double x);
double rdl_cos(double x);
double rdl_atan(double x);

#endif
