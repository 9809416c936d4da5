/* Finds the variables that a command names, from its words as they are before any expansion. */
#include "shell.h"

void clear_names(struct names *names)
{
    names->bytes = 0;
    names->is_cut = false;
}

bool has_name(const struct names *names, const char *name, size_t length)
{
    FOR_EACH_NAME(known, names) {
        size_t same = 0;
        while (same < length && known[same] == name[same])
            same++;
        if (same == length && known[same] == '\0')
            return true;
    }
    return false;
}

void add_name(struct names *names, const char *name, size_t length)
{
    if (has_name(names, name, length))
        return;
    if (names->bytes + length + 1 > NAMES_BYTES) {
        names->is_cut = true;
        return;
    }
    copy_bytes(names->text + names->bytes, name, length);
    names->bytes += length;
    names->text[names->bytes++] = '\0';
}

static bool is_digit(char letter)
{
    return letter >= '0' && letter <= '9';
}

static bool is_name_letter(char letter)
{
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') || letter == '_'
        || is_digit(letter);
}

/* The length of the name with which the text starts, or 0. */
static size_t name_length(const char *text)
{
    size_t length = 0;
    while (!is_digit(text[0]) && is_name_letter(text[length]))
        length++;
    return length;
}

struct search {
    struct names *read;
    struct names *named;
    uint64_t hash;
};

static void add_read(struct search *search, const char *name, size_t length)
{
    add_name(search->read, name, length);
    add_name(search->named, name, length);
}

/* `text` follows a `$`. Returns how much of it was taken. */
static size_t scan_parameter(struct search *search, const char *text)
{
    size_t start = 0;
    if (text[0] == '{')
        start = (text[1] == '#' || text[1] == '!') && name_length(text + 2) > 0 ? 2 : 1;
    size_t length = name_length(text + start);
    char first = text[start];
    if (length > 0) {
        add_read(search, text + start, length);
    } else if (first == '@' || first == '*' || first == '#') {
        add_name(search->named, "$@", 2);
    } else if (is_digit(first)) {
        char positional[] = {'$', first};
        add_name(search->named, positional, sizeof positional);
    }
    return start + length;
}

/* In arithmetic, a bare name is a variable too. */
static void scan_word(struct search *search, const WORD_DESC *word, bool is_arithmetic)
{
    if (word == NULL || word->word == NULL)
        return;
    const char *text = word->word;
    search->hash = hash_bytes(search->hash, text, length_of(text));
    bool is_in_double_quotes = false;
    /* How many parentheses are open in a `$((`. */
    unsigned arithmetic_depth = 0;
    while (*text != '\0') {
        char letter = *text;
        if ((is_arithmetic || arithmetic_depth > 0) && is_name_letter(letter)) {
            size_t length = name_length(text);
            if (length > 0)
                add_read(search, text, length);
            while (is_name_letter(*text))
                text++;
            continue;
        }
        text++;
        if (letter == '\\' && *text != '\0') {
            text++;
        } else if (letter == '"') {
            is_in_double_quotes = !is_in_double_quotes;
        } else if (letter == '\'' && !is_in_double_quotes) {
            while (*text != '\0' && *text++ != '\'')
                continue;
        } else if (letter == '$' && arithmetic_depth == 0 && starts_with(text, "((")) {
            arithmetic_depth = 1;
            text++;
        } else if (letter == '$') {
            text += scan_parameter(search, text);
        } else if (arithmetic_depth > 0 && letter == '(') {
            arithmetic_depth++;
        } else if (arithmetic_depth > 0 && letter == ')') {
            arithmetic_depth--;
        }
    }
}

static void scan_words(struct search *search, const WORD_LIST *words, bool is_arithmetic)
{
    for (; words != NULL; words = words->next)
        scan_word(search, words->word, is_arithmetic);
}

static void scan_redirects(struct search *search, const REDIRECT *redirect)
{
    for (; redirect != NULL; redirect = redirect->next) {
        enum r_instruction what = redirect->instruction;
        if (what <= r_reading_string || what == r_deblank_reading_until
            || (what >= r_err_and_out && what <= r_output_force))
            scan_word(search, redirect->filename, false);
    }
}

static void scan_condition(struct search *search, const COND_COM *condition)
{
    for (; condition != NULL; condition = condition->right) {
        scan_word(search, condition->op, false);
        scan_condition(search, condition->left);
    }
}

/* The builtins whose arguments are names of variables. */
static bool takes_names(const char *command)
{
    static const char *const BUILTINS[] = {
        "declare", "export",    "getopts",  "let",     "local", "mapfile",
        "read",    "readarray", "readonly", "typeset", "unset",
    };
    for (size_t index = 0; index < COUNT_OF(BUILTINS); index++) {
        if (is_equal(command, BUILTINS[index]))
            return true;
    }
    return false;
}

/* Adds the variables that a simple command may set. */
static void find_targets(struct search *search, const WORD_LIST *words)
{
    const char *command = NULL;
    bool are_names = false;
    const char *previous = "";
    for (; words != NULL; words = words->next) {
        const char *word = words->word->word;
        size_t length = name_length(word);
        char next = word[length];
        bool is_assignment = length > 0 && (next == '=' || next == '[' || next == '+');
        if (command == NULL && !is_assignment) {
            command = word;
            are_names = takes_names(command);
        } else if (command == NULL || (are_names && length > 0 && (is_assignment || next == '\0'))) {
            add_name(search->named, word, length);
        } else if (length > 0 && is_equal(previous, "-v") && is_equal(command, "printf")) {
            add_name(search->named, word, length);
        }
        previous = word;
    }
}

uint64_t find_names(const COMMAND *command, struct names *read, struct names *named)
{
    struct search search = {.read = read, .named = named};
    if (command->type == cm_simple) {
        const SIMPLE_COM *simple = command->value;
        scan_words(&search, simple->words, false);
        scan_redirects(&search, simple->redirects);
        find_targets(&search, simple->words);
    } else if (command->type == cm_arith) {
        scan_words(&search, ((ARITH_COM *)command->value)->exp, true);
    } else if (command->type == cm_cond) {
        scan_condition(&search, command->value);
    } else if (command->type == cm_case) {
        scan_word(&search, ((CASE_COM *)command->value)->word, false);
    } else if (command->type == cm_arith_for) {
        const ARITH_FOR_COM *loop = command->value;
        scan_words(&search, loop->init, true);
        scan_words(&search, loop->test, true);
        scan_words(&search, loop->step, true);
    } else {
        scan_words(&search, ((FOR_COM *)command->value)->map_list, false);
    }
    scan_redirects(&search, command->redirects);
    return search.hash;
}
