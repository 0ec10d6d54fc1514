/* A codebook's entries in the order of their codes, the named lists, and their text. */
#ifndef RDL_FORMAT_ENTRIES_H
#define RDL_FORMAT_ENTRIES_H

#include "format/element.h"
#include "format/reader.h"

/* An entry takes at most 15 bytes, as in -1.23456789e-38, and a separator. */
enum { RDL_ENTRIES_TEXT_SIZE = 16 * RDL_MAX_TABLE + 2 };

/* Reads the key `table`. After a failure there is still one entry. */
void rdl_entries_read(rdl_reader *reader, rdl_entries *entries);

/* The name of the table if it has one, or else its list in parentheses. */
void rdl_entries_print(const rdl_entries *entries, char text[RDL_ENTRIES_TEXT_SIZE]);

#endif
