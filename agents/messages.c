/* Writes messages into the mailbox, and rings the doorbell when the tracer must act at once. */
#include "encoding.h"
#include "x86_64.h"

/* "stepdiff", as the argument by which the tracer knows the doorbell from a `getpid`. */
#define DOORBELL UINT64_C(0x6666696470657473)
/* The tracer never answers this, so if it is still there the tracer has gone. */
#define NO_REPLY UINT64_MAX

enum {
    WORD_BYTES = sizeof(uint64_t),
    /* A path, and a function's name or a variable's value. */
    MAX_STRING_BYTES = 4096,
    MAX_STRINGS_BYTES = 2 * (MAX_STRING_BYTES + 1),
    /* Longer names of variables are cut. */
    MAX_NAME_BYTES = 120,
    /* An event's variables are left out once its values take this much. */
    MAX_CAPTURE_BYTES = 40 << 10,
    MAX_MESSAGE_BYTES = 64 << 10,
    /* Few programs have more functions. Beyond these, each question goes to the tracer. */
    KNOWN_FUNCTIONS = 8192,
    MAX_PROBES = 16,
};

/* A message is this header, a capture, and strings that each end in a NUL. */
struct header {
    uint32_t kind;
    /* The length of the whole message. */
    uint32_t words;
    uint32_t function;
    uint32_t line;
    uint64_t frame;
    uint64_t ticks;
    uint32_t part;
    uint32_t strings_bytes;
};

_Static_assert(sizeof(struct header) + MAX_CAPTURE_BYTES + 2 * (WORD_BYTES + MAX_VALUE_BYTES)
                       + MAX_STRINGS_BYTES / 2 <= MAX_MESSAGE_BYTES,
               "the largest event must fit");

struct mailbox stepdiff_mailbox;
bool is_tracing = true;

/* The message that is being written. */
static struct {
    struct header *header;
    uint64_t *end;
    char strings[MAX_STRINGS_BYTES];
    size_t strings_bytes;
    bool has_omitted_variables;
} draft;

static uint64_t current_thread;

static struct {
    uint64_t hash;
    function_id function;
} known_functions[KNOWN_FUNCTIONS];

/* Has the tracer read all messages, and returns its answer to the last. */
static uint32_t ring_doorbell(void)
{
    stepdiff_mailbox.reply = NO_REPLY;
    if (is_tracing)
        getpid_with_argument(DOORBELL);
    stepdiff_mailbox.written = 0;
    if (stepdiff_mailbox.reply == NO_REPLY) {
        is_tracing = false;
        return NOT_TRACED;
    }
    return (uint32_t)stepdiff_mailbox.reply;
}

/* The tracer gives all messages to the thread that rang last. */
void enter_thread(uint64_t thread)
{
    if (thread != current_thread) {
        current_thread = thread;
        ring_doorbell();
    }
}

void begin_event(enum message_kind kind, struct place place)
{
    if (stepdiff_mailbox.written > MAILBOX_WORDS - MAX_MESSAGE_BYTES / WORD_BYTES)
        ring_doorbell();
    draft.header = (struct header *)&stepdiff_mailbox.messages[stepdiff_mailbox.written];
    *draft.header = (struct header){
        .kind = kind,
        .function = place.function,
        .line = place.line,
        .frame = place.frame,
        .part = place.part,
        .ticks = ticks_now(),
    };
    draft.end = (uint64_t *)(draft.header + 1);
    draft.strings_bytes = 0;
    draft.has_omitted_variables = false;
}

static void add_string(const char *text, size_t most_bytes)
{
    for (size_t index = 0; index < most_bytes && text[index] != '\0'; index++)
        draft.strings[draft.strings_bytes++] = text[index];
    draft.strings[draft.strings_bytes++] = '\0';
}

/* A variable's string is its role and its name. Its value is one chunk of the capture. */
static void open_variable(enum role role, const char *name)
{
    draft.strings[draft.strings_bytes++] = (char)role;
    add_string(name, MAX_NAME_BYTES);
    begin_value(draft.end + 1);
}

bool begin_variable(enum role role, const char *name)
{
    /* An uncaught error is no event, and is of no use without its value. */
    if (stepdiff_mailbox.value_depth == NO_VALUES && draft.header->kind != MESSAGE_UNCAUGHT)
        return false;
    size_t bytes_so_far = (size_t)((char *)draft.end - (char *)draft.header);
    bool has_room_for_names = draft.strings_bytes + 2 * (MAX_NAME_BYTES + 2) <= MAX_STRINGS_BYTES / 2;
    if (bytes_so_far > MAX_CAPTURE_BYTES || !has_room_for_names) {
        omit_variables();
        return false;
    }
    open_variable(role, name);
    return true;
}

/* src/vars/value/capture.rs has the layout of a chunk's header. */
void end_variable(void)
{
    const uint64_t opens_slot = UINT64_C(1) << 63;
    const unsigned length_shift = 48;
    const uint64_t script_value_address = 1;
    size_t bytes = end_value();
    draft.end[0] = opens_slot | (uint64_t)bytes << length_shift | script_value_address;
    char *data = (char *)(draft.end + 1);
    for (; bytes % WORD_BYTES != 0; bytes++)
        data[bytes] = 0;
    draft.end += 1 + bytes / WORD_BYTES;
}

void omit_variables(void)
{
    draft.has_omitted_variables = stepdiff_mailbox.value_depth != NO_VALUES;
}

void end_event(void)
{
    if (draft.has_omitted_variables) {
        open_variable(LOCAL, "...");
        put_omitted();
        end_variable();
    }
    draft.end[draft.strings_bytes / WORD_BYTES] = 0;
    copy_bytes(draft.end, draft.strings, draft.strings_bytes);
    uint64_t *end = draft.end + (draft.strings_bytes + WORD_BYTES - 1) / WORD_BYTES;
    draft.header->strings_bytes = (uint32_t)draft.strings_bytes;
    draft.header->words = (uint32_t)(end - (uint64_t *)draft.header);
    /* The thread may be stopped between any two instructions, and the tracer then reads up to here. */
    uint64_t written = (uint64_t)(end - stepdiff_mailbox.messages);
    __atomic_store_n(&stepdiff_mailbox.written, written, __ATOMIC_RELEASE);
}

function_id ask_about_function(const char *file, const char *name, uint32_t line, bool is_main)
{
    begin_event(MESSAGE_FUNCTION, (struct place){.line = line, .part = is_main});
    add_string(file, MAX_STRING_BYTES);
    add_string(name, MAX_STRING_BYTES);
    end_event();
    return ring_doorbell();
}

function_id find_function(const char *file, const char *name, uint32_t line, bool is_main)
{
    uint64_t hash = hash_bytes(line, file, length_of(file) + 1);
    /* A hash of 0 marks a free entry. */
    hash = hash_bytes(hash, name, length_of(name) + 1) | UINT64_C(1) << 63;
    for (size_t probe = 0; probe < MAX_PROBES; probe++) {
        size_t index = (hash + probe) % KNOWN_FUNCTIONS;
        if (known_functions[index].hash == 0) {
            known_functions[index].function = ask_about_function(file, name, line, is_main);
            known_functions[index].hash = hash;
        }
        if (known_functions[index].hash == hash)
            return known_functions[index].function;
    }
    return ask_about_function(file, name, line, is_main);
}

void report_getenv(const char *name, const char *value)
{
    begin_event(MESSAGE_GETENV, INNERMOST_PLACE);
    add_string(name, MAX_STRING_BYTES);
    if (value != NULL) {
        add_string(value, MAX_STRING_BYTES);
        /* A value that was cut is told from another by its hash. */
        size_t length = length_of(value);
        if (length > MAX_STRING_BYTES)
            *draft.end++ = hash_bytes(0, value, length);
    }
    end_event();
}

void report_gap(const char *reason)
{
    begin_event(MESSAGE_GAP, INNERMOST_PLACE);
    add_string(reason, MAX_STRING_BYTES);
    end_event();
}
