/* Encodes one value, and keeps it within bounds. docs/script-lines.md lists the bounds. */
#include "encoding.h"

struct bounds {
    /* No further item is begun once a value takes this much. */
    size_t bytes;
    /* How many containers may lie within each other and still show their items. */
    unsigned nesting;
    /* The items of the outermost container, and of the others. */
    unsigned outer_items;
    unsigned inner_items;
};

enum {
    DEEPEST_NESTING = 6,
    /* Enough for most values of PATH. */
    OUTER_STRING_BYTES = 1024,
    INNER_STRING_BYTES = 160,
    /* A longer string would cost over 10 microseconds to hash, at each statement. */
    MAX_HASHED_BYTES = 64 << 10,
    MAX_NAME_BYTES = 100,
    /* What can follow the last look at `bytes`: a name or a key, a string, and the ends of all
     * containers. */
    SPARE_BYTES = 1024,
};

/* Every variable is encoded at every statement, so these bound the cost of a line. */
static const struct bounds FLAT = {.bytes = 3072, .nesting = 3, .outer_items = 64, .inner_items = 32};
static const struct bounds DEEP = {
    .bytes = MAX_VALUE_BYTES - SPARE_BYTES,
    .nesting = DEEPEST_NESTING,
    .outer_items = 512,
    .inner_items = 128,
};

enum rest { WHOLE, REST_UNKNOWN, REST_HASHED };

static struct {
    const struct bounds *bounds;
    char *start;
    char *end;
    /* How many containers are open. */
    unsigned nesting;
    /* For each of those, from index 1: its items so far, and whether it has said that more follow. */
    unsigned items[DEEPEST_NESTING + 2];
    bool is_cut[DEEPEST_NESTING + 2];
} value;

void begin_value(void *start)
{
    value.bounds = stepdiff_mailbox.value_depth == DEEP_VALUES ? &DEEP : &FLAT;
    value.start = start;
    value.end = start;
    value.nesting = 0;
}

size_t end_value(void)
{
    return (size_t)(value.end - value.start);
}

static void add_byte(unsigned byte)
{
    *value.end++ = (char)byte;
}

static void add_word(uint64_t word)
{
    __builtin_memcpy(value.end, &word, sizeof word);
    value.end += sizeof word;
}

static void add_length(size_t length)
{
    add_byte(length & 0xff);
    add_byte((unsigned)(length >> 8));
}

static void add_bytes(const char *bytes, size_t count)
{
    copy_bytes(value.end, bytes, count);
    value.end += count;
}

static size_t length_of_name(const char *name)
{
    size_t length = length_of(name);
    return length < MAX_NAME_BYTES ? length : MAX_NAME_BYTES;
}

static void add_name(const char *name)
{
    size_t length = length_of_name(name);
    add_length(length);
    add_bytes(name, length);
}

void put_omitted(void)
{
    add_byte(TAG_OMITTED);
}

void put_literal(const char *text)
{
    add_byte(TAG_LITERAL);
    add_name(text);
}

void put_opaque(const char *kind, const char *name)
{
    size_t kind_bytes = length_of_name(kind);
    size_t name_bytes = name != NULL ? length_of_name(name) : 0;
    add_byte(TAG_LITERAL);
    add_length(length_of("<>") + kind_bytes + (name != NULL ? 1 + name_bytes : 0));
    add_byte('<');
    add_bytes(kind, kind_bytes);
    if (name != NULL) {
        add_byte(' ');
        add_bytes(name, name_bytes);
    }
    add_byte('>');
}

void put_bool(bool truth)
{
    add_byte(TAG_BOOL);
    add_byte(truth);
}

void put_signed(int64_t number)
{
    add_byte(TAG_SIGNED);
    add_word((uint64_t)number);
}

void put_unsigned(uint64_t number)
{
    add_byte(TAG_UNSIGNED);
    add_word(number);
}

void put_float(double number)
{
    uint64_t bits;
    __builtin_memcpy(&bits, &number, sizeof bits);
    add_byte(TAG_FLOAT);
    add_word(bits);
}

/* Returns whether all of it was kept. */
static bool add_start_of_string(enum value_tag tag, const char *bytes, size_t length)
{
    size_t most = value.nesting == 0 ? OUTER_STRING_BYTES : INNER_STRING_BYTES;
    size_t kept = length < most ? length : most;
    add_byte(tag);
    add_length(kept);
    add_bytes(bytes, kept);
    return kept == length;
}

void put_string(enum value_tag tag, const char *bytes, size_t length)
{
    if (add_start_of_string(tag, bytes, length)) {
        add_byte(WHOLE);
    } else if (length > MAX_HASHED_BYTES) {
        add_byte(REST_UNKNOWN);
    } else {
        add_byte(REST_HASHED);
        add_word(length);
        add_word(hash_bytes(0, bytes, length));
    }
}

void put_start_of_text(const char *bytes, size_t length)
{
    add_start_of_string(TAG_TEXT, bytes, length);
    add_byte(REST_UNKNOWN);
}

void put_text(const char *text)
{
    put_string(TAG_TEXT, text, length_of(text));
}

static void open_container(void)
{
    value.nesting++;
    value.items[value.nesting] = 0;
    value.is_cut[value.nesting] = false;
}

void begin_container(enum value_tag tag, uint64_t count)
{
    add_byte(tag);
    add_word(count);
    open_container();
}

bool begin_item(void)
{
    const struct bounds *bounds = value.bounds;
    unsigned most = value.nesting == 1 ? bounds->outer_items : bounds->inner_items;
    if (value.nesting > bounds->nesting || value.items[value.nesting] == most)
        return false;
    if (end_value() >= bounds->bytes)
        return false;
    value.items[value.nesting]++;
    return true;
}

void begin_object(const char *class_name)
{
    add_byte(TAG_OBJECT);
    add_name(class_name);
    open_container();
}

/* A field starts as a literal does. An object has no count, so it says itself that it was cut. */
bool begin_field(const char *name)
{
    if (begin_item()) {
        put_literal(name);
        return true;
    }
    if (!value.is_cut[value.nesting])
        put_omitted();
    value.is_cut[value.nesting] = true;
    return false;
}

void end_container(void)
{
    add_byte(TAG_END);
    value.nesting--;
}
