/* Typed access to the values of a scheme's keys. After a failure the reader keeps that message and
 * returns harmless values, so that the rules can be written one after another. */
#ifndef RDL_FORMAT_READER_H
#define RDL_FORMAT_READER_H

#include "format/scheme.h"
#include "format/settings.h"

typedef struct rdl_reader {
    const rdl_settings *settings;
    rdl_status status;
} rdl_reader;

static inline bool rdl_reader_has(const rdl_reader *reader, rdl_key key) {
    return reader->settings->values[key].start != NULL;
}

/* Fails with a message that gives the key and its value, then the formatted rule. */
void rdl_reader_refuse(rdl_reader *reader, rdl_key key, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Refuses whichever of the keys `first` to `last` is given, saying where it does apply. */
void rdl_reader_forbid(rdl_reader *reader, rdl_key first, rdl_key last, const char *place);

/* A key with no default. */
int rdl_read_required(rdl_reader *reader, rdl_key key, int low, int high);

/* Each of these returns `fallback` for a key that is not given. */
int64_t rdl_read_integer(rdl_reader *reader, rdl_key key, int64_t low, int64_t high,
                         int64_t fallback);
int rdl_read_word(rdl_reader *reader, rdl_key key, const char *const *words, int fallback);

/* If not given: a named codebook's flat blocks where the scale is `computed`, else `tensor`. */
rdl_group rdl_read_group(rdl_reader *reader, bool computed);

#endif
