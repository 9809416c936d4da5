/* What all agents share: the mailbox through which they talk to the tracer, and the encoding of
 * events and values. src/language/mod.rs has the theory, and src/language/message.rs is the reader.
 *
 * An agent runs inside the interpreter with no C library. It declares what it needs of the
 * interpreter itself, so that building it needs no interpreter's headers, and the tracer links it.
 * Nothing here takes a lock: the caller sees to it that one thread writes at a time. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A symbol of the interpreter. An optional one has the address 0 if this version lacks it. */
#define IMPORT extern __attribute__((visibility("default")))
#define OPTIONAL IMPORT __attribute__((weak))
#define EXPORT __attribute__((visibility("default")))

/* Begins the definition of `wrap_NAME`, to which the tracer diverts all calls of the function NAME.
 * It can call the real function as `original_NAME`. */
#define WRAP(result, name, ...) \
    EXPORT result (*original_##name)(__VA_ARGS__); \
    EXPORT result wrap_##name(__VA_ARGS__)

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

/* Each time that this is full, the interpreter waits while the tracer empties it. */
enum { MAILBOX_WORDS = 32 << 10 };

enum value_depth { NO_VALUES, FLAT_VALUES, DEEP_VALUES };

struct mailbox {
    /* How many words of `messages` hold finished messages. */
    uint64_t written;
    /* The tracer's answer to the doorbell. */
    uint64_t reply;
    /* The interpreter's version, as its major number times 100 plus its minor number. */
    uint64_t version;
    uint64_t value_depth;
    uint64_t messages[MAILBOX_WORDS];
};
extern EXPORT struct mailbox stepdiff_mailbox;

enum message_kind {
    MESSAGE_STATEMENT = 1,
    MESSAGE_CALL,
    MESSAGE_RETURN,
    MESSAGE_RAISE,
    MESSAGE_UNCAUGHT,
    MESSAGE_FUNCTION,
    MESSAGE_GETENV,
    MESSAGE_GAP,
};

/* The tracer's number for a function that it wants traced, or NOT_TRACED. */
typedef uint32_t function_id;
enum { NOT_TRACED = 0 };

struct place {
    function_id function;
    uint32_t line;
    /* Any number that no other live frame of the thread has. */
    uint64_t frame;
    /* Tells apart the statements of one line, and rises in the order in which they run. */
    uint32_t part;
};
/* For an error: the statement at which the innermost traced frame stands. */
#define INNERMOST_PLACE ((struct place){.function = NOT_TRACED})

enum role { PARAMETER = 'p', LOCAL = 'l', GLOBAL = 'g', RESULT = 'r' };

/* False once the tracer has gone. */
extern bool is_tracing;

/* Must precede any message of a thread, if the interpreter has several. */
void enter_thread(uint64_t thread);

/* Asks the tracer about a function. `is_main` says that it belongs to the script that the
 * interpreter was told to run. */
function_id ask_about_function(const char *file, const char *name, uint32_t line, bool is_main);
/* The same, but each answer is remembered. */
function_id find_function(const char *file, const char *name, uint32_t line, bool is_main);

/* The script has read a variable of its environment. `value` is null if that is not set. */
void report_getenv(const char *name, const char *value);
/* Events are missing from here on. */
void report_gap(const char *reason);

/* An event is `begin_event`, any number of variables, and `end_event`. A variable is
 * `begin_variable`, and if that returns true, one value and `end_variable`. */
void begin_event(enum message_kind kind, struct place place);
bool begin_variable(enum role role, const char *name);
void end_variable(void);
void end_event(void);
/* Says that the event has more variables than it shows. */
void omit_variables(void);

/* The first byte of each value. src/vars/value/script/decode.rs has what follows it. */
enum value_tag {
    TAG_END,
    TAG_OMITTED,
    TAG_LITERAL,
    TAG_BOOL,
    TAG_SIGNED,
    TAG_UNSIGNED,
    TAG_FLOAT,
    TAG_TEXT,
    TAG_BYTES,
    TAG_LIST,
    TAG_TUPLE,
    TAG_SET,
    TAG_ORDERED_MAP,
    TAG_MAP,
    TAG_PAIRS,
    TAG_OBJECT,
};
#define UNKNOWN_COUNT UINT64_MAX

/* Stands for a value that lies beyond the bounds. */
void put_omitted(void);
/* A value that is shown as these words, such as `None`. */
void put_literal(const char *text);
/* A value that is shown as `<KIND NAME>`, or as `<KIND>` if `name` is null. */
void put_opaque(const char *kind, const char *name);
void put_bool(bool truth);
void put_signed(int64_t number);
void put_unsigned(uint64_t number);
void put_float(double number);
/* `tag` is TAG_TEXT or TAG_BYTES. */
void put_string(enum value_tag tag, const char *bytes, size_t length);
/* The start of a text whose rest is not known. */
void put_start_of_text(const char *bytes, size_t length);
void put_text(const char *text);

/* A container is `begin_container`, one item for each time that `begin_item` returns true, and
 * `end_container`. An item of a map is a key and a value. */
void begin_container(enum value_tag tag, uint64_t count);
bool begin_item(void);
/* An object is `begin_object`, one value for each time that `begin_field` returns true, and
 * `end_container`. A field's name may be empty. */
void begin_object(const char *class_name);
bool begin_field(const char *name);
void end_container(void);

/* What a C library would provide. */
size_t length_of(const char *text);
bool is_equal(const char *a, const char *b);
bool starts_with(const char *text, const char *start);
bool ends_with(const char *text, const char *end);
void copy_bytes(void *to, const void *from, size_t count);
uint64_t hash_bytes(uint64_t hash, const char *bytes, size_t count);

/* The field of this type that lies `offset` bytes into a structure whose layout depends on the
 * interpreter's version. */
#define FIELD_AT(type, structure, offset) (*(type *)((char *)(structure) + (offset)))
