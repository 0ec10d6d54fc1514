#include "format/text.h"

/* Longer than any valid word; the rest of a typed one is not compared. */
enum { MAX_WORD = 24 };

bool rdl_text_skip(rdl_text *piece, const char *prefix) {
    const size_t length = strlen(prefix);
    if (piece->length < length || memcmp(piece->start, prefix, length) != 0) return false;
    piece->start += length;
    piece->length -= length;
    return true;
}

bool rdl_text_unwrap(rdl_text *piece) {
    if (piece->length < 2 || piece->start[0] != '(' || piece->start[piece->length - 1] != ')')
        return false;
    *piece = (rdl_text){piece->start + 1, piece->length - 2};
    return true;
}

rdl_text rdl_text_cut(rdl_text *rest, char separator) {
    const rdl_text whole = *rest;
    int depth = 0;
    for (size_t i = 0; i < whole.length; i++) {
        depth += (whole.start[i] == '(') - (whole.start[i] == ')');
        if (whole.start[i] != separator || depth != 0) continue;
        *rest = (rdl_text){whole.start + i + 1, whole.length - i - 1};
        return (rdl_text){whole.start, i};
    }
    *rest = (rdl_text){NULL, 0};
    return whole;
}

int rdl_text_find(rdl_text piece, const char *const *words) {
    for (int i = 0; words[i]; i++) {
        if (rdl_text_is(piece, words[i])) return i;
    }
    return -1;
}

static int least(int a, int b) { return a < b ? a : b; }

/* Counts insertions, deletions, replacements and swaps of neighbours. */
static int edit_distance(const char *a, int a_length, const char *b, int b_length) {
    int edits[MAX_WORD + 1][MAX_WORD + 1] = {{0}};
    for (int i = 0; i <= a_length; i++)
        edits[i][0] = i;
    for (int j = 0; j <= b_length; j++)
        edits[0][j] = j;
    for (int i = 1; i <= a_length; i++) {
        for (int j = 1; j <= b_length; j++) {
            edits[i][j] = least(least(edits[i - 1][j], edits[i][j - 1]) + 1,
                                edits[i - 1][j - 1] + (a[i - 1] != b[j - 1]));
            if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
                edits[i][j] = least(edits[i][j], edits[i - 2][j - 2] + 1);
            }
        }
    }
    return edits[a_length][b_length];
}

void rdl_suggest(rdl_suggestion *suggestion, const char *word) {
    const rdl_text typed = suggestion->typed;
    const int edits = edit_distance(typed.start, least((int)typed.length, MAX_WORD), word,
                                    least((int)strlen(word), MAX_WORD));
    if (suggestion->word && edits >= suggestion->edits) return;
    suggestion->word = word;
    suggestion->edits = edits;
}

const char *rdl_nearest_word(rdl_text typed, const char *const *words) {
    rdl_suggestion suggestion = {.typed = typed};
    for (int i = 0; words[i]; i++)
        rdl_suggest(&suggestion, words[i]);
    return suggestion.word;
}
