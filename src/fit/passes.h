/* Passes over a whole matrix, on the threads of a team. */
#ifndef RDL_FIT_PASSES_H
#define RDL_FIT_PASSES_H

#include "fit/panel.h"

/* `codes` is in the native layout, or NULL. */
rdl_status rdl_fit_rows(const rdl_fit_pass *pass, const rdl_fit_table *table,
                        const rdl_plane *codes);

/* The search for groups that span rows. `pass` has no feedback. */
rdl_status rdl_fit_shared_scales(const rdl_fit_pass *pass, const rdl_fit_table *table);

#endif
