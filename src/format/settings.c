#include "format/settings.h"

#include "format/number.h"

rdl_status rdl_clean_text(const char *what, const char *text, char clean[RDL_MAX_SCHEME_TEXT + 1]) {
    if (!text) return RDL_INVALID("%s must not be NULL", what);
    size_t length = 0;
    for (size_t i = 0; text[i]; i++) {
        if (i == RDL_MAX_SCHEME_TEXT) {
            return RDL_INVALID("%s %s is longer than %d bytes", what, rdl_quote(text, i).text,
                               RDL_MAX_SCHEME_TEXT);
        }
        /* Not tolower and isspace, which follow the locale. */
        if (strchr(" \t\n\v\f\r", text[i])) continue;
        clean[length++] = (char)(text[i] >= 'A' && text[i] <= 'Z' ? text[i] - 'A' + 'a' : text[i]);
    }
    clean[length] = '\0';
    return RDL_OK;
}

static bool is_balanced(rdl_text text) {
    int depth = 0;
    for (size_t i = 0; i < text.length && depth >= 0; i++) {
        depth += (text.start[i] == '(') - (text.start[i] == ')');
    }
    return depth == 0;
}

/* Such as e11m52, for which the nearest name would be no help. */
static bool names_too_wide_a_float(rdl_text name) {
    int64_t exponent, mantissa;
    if (!rdl_text_skip(&name, "e")) return false;
    const rdl_text first = rdl_text_cut(&name, 'm');
    return name.start && rdl_parse_integer(first, &exponent) &&
           rdl_parse_integer(name, &mantissa) && (exponent > 8 || mantissa > 23);
}

/* Such as q4_k_m: a K-quant, and the size of llama.cpp's mix of it with wider ones. */
static bool names_a_mix(rdl_text name) {
    static const char *const sizes[] = {"_k_s", "_k_m", "_k_l", "_k_xl", NULL};
    return name.length > 4 && rdl_name_definition((rdl_text){name.start, 4}) &&
           rdl_text_find((rdl_text){name.start + 2, name.length - 2}, sizes) >= 0;
}

static rdl_status read_family(rdl_text name, rdl_settings *settings) {
    const int table = rdl_text_find(name, rdl_table_words);
    if (table >= 0) {
        *settings = (rdl_settings){.family = RDL_FAMILY_CODEBOOK,
                                   .block = table < RDL_TABLE_NF4 ? 256 : 64,
                                   .values[RDL_KEY_TABLE] = name};
        return RDL_OK;
    }
    for (int family = 0; rdl_family_words[family]; family++) {
        rdl_text suffix = name;
        if (!rdl_text_skip(&suffix, rdl_family_words[family])) continue;
        *settings = (rdl_settings){.family = (rdl_family)family};
        if (family < RDL_FAMILY_INT) {
            if (suffix.length == 0) return RDL_OK;
            continue;
        }
        int64_t width;
        if (!rdl_parse_integer(suffix, &width) || suffix.start[0] == '+') continue;
        if (width < 2 || width > 32) {
            return RDL_INVALID("format %s is not supported; an integer has 2..32 bits",
                               rdl_text_quote(name).text);
        }
        settings->width = (int)width;
        return RDL_OK;
    }
    if (names_too_wide_a_float(name)) {
        return RDL_INVALID("format %s is not supported; a float has at most 8 exponent and 23 "
                           "mantissa bits",
                           rdl_text_quote(name).text);
    }
    const rdl_quoted typed = rdl_text_quote(name);
    if (names_a_mix(name)) {
        return RDL_INVALID("format %s is not one scheme, but llama.cpp's mix of several; use %.4s, "
                           "or let roundel quantize --bits choose a scheme for each tensor",
                           typed.text, name.start);
    }
    const char *meant = rdl_names_meant(name), *nearest = rdl_nearest_name(name);
    if (!meant && nearest)
        return RDL_INVALID("format %s is not supported; did you mean '%s'?", typed.text, nearest);
    return RDL_INVALID("format %s is not supported; use %s", typed.text,
                       meant ? meant : "a name such as int8, e4m3, nf4, mxfp4 or q4_0");
}

static rdl_status read_name(rdl_text name, rdl_settings *settings) {
    rdl_text_skip(&name, "torch.");
    if (name.length == 0) return RDL_INVALID("a scheme begins with a name, such as e4m3 or int8");
    const char *definition = rdl_name_definition(name);
    const rdl_status status = definition ? rdl_settings_parse(rdl_text_of(definition), settings)
                                         : read_family(name, settings);
    if (status != RDL_OK) return status;
    settings->name = name;
    for (int key = 0; key < RDL_KEY_COUNT; key++) {
        settings->inherited[key] = settings->values[key].start != NULL;
    }
    return RDL_OK;
}

static rdl_status read_pair(rdl_text pair, rdl_settings *settings) {
    rdl_text value = pair;
    const rdl_text word = rdl_text_cut(&value, '=');
    if (word.length == 0 || value.length == 0) {
        return RDL_INVALID("expected key=value, but found %s", rdl_text_quote(pair).text);
    }
    const int key = rdl_text_find(word, rdl_key_words);
    if (key < 0) {
        return RDL_INVALID("key %s is not supported; did you mean '%s'?", rdl_text_quote(word).text,
                           rdl_nearest_word(word, rdl_key_words));
    }
    if (settings->values[key].start && !settings->inherited[key]) {
        return RDL_INVALID("%s is given twice; a key may appear once", rdl_key_words[key]);
    }
    settings->values[key] = value;
    settings->inherited[key] = false;
    return RDL_OK;
}

static rdl_status check_balanced(rdl_text text) {
    if (is_balanced(text)) return RDL_OK;
    return RDL_INVALID("the parentheses in %s do not match", rdl_text_quote(text).text);
}

rdl_status rdl_settings_parse(rdl_text text, rdl_settings *settings) {
    rdl_status status = check_balanced(text);
    if (status == RDL_OK) status = read_name(rdl_text_cut(&text, ':'), settings);
    while (status == RDL_OK && text.start)
        status = read_pair(rdl_text_cut(&text, ','), settings);
    return status;
}

rdl_status rdl_settings_change(rdl_text pairs, rdl_settings *settings) {
    if (pairs.length == 0) return RDL_OK;
    rdl_settings changes = {0};
    rdl_status status = check_balanced(pairs);
    while (status == RDL_OK && pairs.start)
        status = read_pair(rdl_text_cut(&pairs, ','), &changes);
    for (int key = 0; status == RDL_OK && key < RDL_KEY_COUNT; key++) {
        if (!changes.values[key].start) continue;
        settings->values[key] = changes.values[key];
        settings->inherited[key] = false;
    }
    return status;
}
