/* Pieces of a text, and the search for the word that a mistyped one was meant to be. */
#ifndef RDL_FORMAT_TEXT_H
#define RDL_FORMAT_TEXT_H

#include <stdbool.h>
#include <string.h>

#include "core/status.h"

typedef struct rdl_text {
    const char *start; /* NULL if absent, which differs from empty. */
    size_t length;
} rdl_text;

static inline rdl_text rdl_text_of(const char *text) { return (rdl_text){text, strlen(text)}; }

static inline bool rdl_text_is(rdl_text piece, const char *word) {
    /* Most words differ at once, and a call to strncmp would be most of the time of parsing. */
    size_t i = 0;
    while (i < piece.length && word[i] && word[i] == piece.start[i])
        i++;
    return piece.start && i == piece.length && word[i] == '\0';
}

static inline rdl_quoted rdl_text_quote(rdl_text piece) {
    return rdl_quote(piece.start, piece.length);
}

/* Removes `prefix` from the front of `piece` if it is there, and says whether it was. */
bool rdl_text_skip(rdl_text *piece, const char *prefix);

/* Removes the parentheses around `piece`, and says whether it had them. */
bool rdl_text_unwrap(rdl_text *piece);

/* Returns what precedes the first `separator` outside parentheses, and leaves what follows it in
 * `rest`. With no such separator, returns everything and leaves `rest` absent. */
rdl_text rdl_text_cut(rdl_text *rest, char separator);

/* The position of `piece` in a list that ends with NULL, or -1. */
int rdl_text_find(rdl_text piece, const char *const *words);

/* Start with only `typed` set. Of the words offered, the first with the fewest edits wins. */
typedef struct rdl_suggestion {
    rdl_text typed;
    const char *word;
    int edits;
} rdl_suggestion;

void rdl_suggest(rdl_suggestion *suggestion, const char *word);

/* The best suggestion from a list that ends with NULL. */
const char *rdl_nearest_word(rdl_text typed, const char *const *words);

#endif
