/* The bash agent's way in: bash runs every command, simple or compound, through one function.
 *
 * Wrapping that leaves the DEBUG trap and `set -x` to the script. bash leaves it by `longjmp` for
 * `return` and for errors, so nothing here counts on coming back: the frames are brought in line with
 * bash's own depth before each command. */
#include "shell.h"

enum {
    /* Deeper calls are not traced. */
    MAX_FRAMES = 256,
    /* Further commands on one line share the last position. */
    MAX_COMMANDS_A_LINE = 32,
    /* A place's `part` is the command's position on its line, above this many bits of its hash. */
    HASH_BITS = 16,
};

/* The main script, a function, or a file that is sourced. */
struct frame {
    /* Of its file and its name. 0 if it has run no command yet. */
    uint64_t identity;
    function_id function;
    uint32_t line;
    /* What bash's variables of these names were when it began. */
    int evalnest;
    int running_trap;
    int subshell_level;
    /* This process runs a `$(...)` of the frame's latest command. */
    bool is_substitution;
    /* The commands that have run since it came to this line. */
    const COMMAND *commands[MAX_COMMANDS_A_LINE];
    size_t command_count;
    /* What its latest command named. */
    struct names names;
};

static struct frame frames[MAX_FRAMES];
static size_t frame_count;

/* The innermost `for` loop that is running. bash tells nothing of its iterations but that it runs the
 * body again. */
static struct running_loop {
    const COMMAND *command;
    const COMMAND *body;
    size_t depth;
    bool has_begun;
} loop;

/* False while bash reads the script's next command. */
static bool is_in_command;

static size_t current_depth(void)
{
    return (size_t)(funcnest + sourcelevel);
}

static struct place place_in(size_t depth, uint32_t part)
{
    return (struct place){frames[depth].function, frames[depth].line, depth, part};
}

static void put_status(enum role role, const char *name, int status)
{
    if (begin_variable(role, name)) {
        put_signed(status);
        end_variable();
    }
}

/* Its variables can be shown only while bash still has its locals. */
static void pop_frame(int status, bool has_variables)
{
    const struct frame *frame = &frames[--frame_count];
    if (frame->function == NOT_TRACED)
        return;
    begin_event(MESSAGE_RETURN, place_in(frame_count, 0));
    put_status(RESULT, "return", status);
    if (has_variables) {
        FOR_EACH_NAME(name, &frame->names)
            put_shell_variable(GLOBAL, name);
    }
    end_event();
}

static void pop_frames_above(size_t depth, int status)
{
    while (frame_count > depth + 1)
        pop_frame(status, false);
}

static void start_frame(size_t depth, uint64_t identity, const char *file, const char *name)
{
    struct frame *frame = &frames[depth];
    frame->identity = identity;
    frame->line = 1;
    if (is_equal(name, "source") || depth == 0) {
        name = depth == 0 ? "main" : "source";
    } else if (find_function_def != NULL) {
        const COMMAND_HEAD *definition = find_function_def(name);
        if (definition != NULL && definition->line > 0)
            frame->line = (uint32_t)definition->line;
    }
    frame->function = find_function(file, name, frame->line, depth == 0);
    frame->evalnest = evalnest;
    frame->running_trap = running_trap;
    frame->subshell_level = subshell_level;
    frame->is_substitution = false;
    frame->command_count = 0;
    clear_names(&frame->names);
    if (frame->function != NOT_TRACED) {
        begin_event(MESSAGE_CALL, place_in(depth, 0));
        put_arguments();
        end_event();
    }
}

/* Brings the frames in line with bash's. Returns whether the innermost is new. */
static bool enter_frame(size_t depth)
{
    pop_frames_above(depth, last_command_exit_value);
    for (; frame_count <= depth; frame_count++) {
        frames[frame_count].identity = 0;
        frames[frame_count].function = NOT_TRACED;
    }
    const char *file = first_item_of("BASH_SOURCE");
    const char *name = depth > 0 ? first_item_of("FUNCNAME") : NULL;
    /* bash has no file for a command line, and calls that of a function from there by these names. */
    if (file == NULL || file[0] == '\0' || is_equal(file, "environment") || is_equal(file, "main"))
        file = "(command line)";
    if (name == NULL)
        name = "source";
    uint64_t identity = hash_bytes(hash_bytes(0, file, length_of(file)), name, length_of(name)) | 1;
    if (identity == frames[depth].identity)
        return false;
    start_frame(depth, identity, file, name);
    return true;
}

/* Moves the frame to a command, and returns the command's position on its line. */
static uint32_t move_to(struct frame *frame, const COMMAND *command)
{
    bool is_forked = subshell_level != frame->subshell_level;
    if (is_forked && (subshell_environment & (SUBSHELL_COMSUB | SUBSHELL_PROCSUB)))
        frame->is_substitution = true;
    /* bash parses these from a string, in which its count of lines is not that of the file. */
    bool is_from_string = frame->is_substitution || evalnest != frame->evalnest;
    int line = ((COMMAND_HEAD *)command->value)->line;
    if (!is_from_string && line > 0 && (uint32_t)line != frame->line) {
        frame->line = (uint32_t)line;
        frame->command_count = 0;
    }
    size_t position = 0;
    while (position < frame->command_count && frame->commands[position] != command)
        position++;
    if (position == MAX_COMMANDS_A_LINE)
        position--;
    frame->commands[position] = command;
    frame->command_count = position + 1;
    return (uint32_t)position;
}

static void report_command(size_t depth, const COMMAND *command)
{
    static struct names read, named;
    struct frame *frame = &frames[depth];
    bool is_first = frame->command_count == 0;
    uint32_t position = move_to(frame, command);
    clear_names(&read);
    clear_names(&named);
    uint64_t hash = find_names(command, &read, &named);

    uint32_t part = position << HASH_BITS | (uint32_t)(hash >> (64 - HASH_BITS));
    begin_event(MESSAGE_STATEMENT, place_in(depth, part));
    if (!is_first)
        put_status(LOCAL, "$?", last_command_exit_value);
    FOR_EACH_NAME(name, &named)
        put_shell_variable(GLOBAL, name);
    FOR_EACH_NAME(name, &frame->names) {
        if (!has_name(&named, name, length_of(name)))
            put_shell_variable(GLOBAL, name);
    }
    if (named.is_cut)
        omit_variables();
    end_event();
    FOR_EACH_NAME(name, &read)
        report_if_inherited(name);

    copy_bytes(frame->names.text, named.text, named.bytes);
    frame->names.bytes = named.bytes;
}

static const COMMAND *body_of_loop(const COMMAND *command)
{
    if (command->type == cm_for || command->type == cm_select)
        return ((FOR_COM *)command->value)->action;
    if (command->type == cm_arith_for)
        return ((ARITH_FOR_COM *)command->value)->action;
    return NULL;
}

static void begin_iteration(void)
{
    if (loop.has_begun)
        report_command(loop.depth, loop.command);
    loop.has_begun = true;
    if (loop.command->type != cm_arith_for) {
        const char *variable = ((FOR_COM *)loop.command->value)->name->word;
        add_name(&frames[loop.depth].names, variable, length_of(variable));
    }
}

/* The other kinds only hold further commands, and do nothing themselves. */
static bool is_statement(const COMMAND *command)
{
    enum command_type type = command->type;
    return type == cm_simple || type == cm_arith || type == cm_cond || type == cm_case
        || body_of_loop(command) != NULL;
}

static void before_command(size_t depth, const COMMAND *command)
{
    /* The text of a trap has no line. The functions that it calls are traced. */
    if (frames[depth].function == NOT_TRACED || running_trap != frames[depth].running_trap)
        return;
    if (command == loop.body && depth == loop.depth)
        begin_iteration();
    if (is_statement(command))
        report_command(depth, command);
    if (body_of_loop(command) != NULL)
        loop = (struct running_loop){command, body_of_loop(command), depth, false};
}

WRAP(int, execute_command_internal, COMMAND *command, int is_asynchronous, int pipe_in, int pipe_out,
     void *to_close)
{
    static bool is_too_deep;
    size_t depth = current_depth();
    if (is_tracing && depth >= MAX_FRAMES && !is_too_deep)
        report_gap("the script's functions nest more than 256 deep, and deeper ones are not traced");
    is_too_deep = depth >= MAX_FRAMES;
    /* A command gets this far even if `break`, `continue` or `set -n` has it skipped. */
    bool is_skipped = command == NULL || breaking || continuing || read_but_dont_execute;
    if (!is_tracing || is_too_deep || is_skipped)
        return original_execute_command_internal(command, is_asynchronous, pipe_in, pipe_out, to_close);

    static int latest_funcnest;
    bool is_function_body = enter_frame(depth) && funcnest > latest_funcnest;
    latest_funcnest = funcnest;
    struct running_loop outer_loop = loop;
    outer_loop.has_begun |= command == loop.body;
    before_command(depth, command);
    bool was_in_command = is_in_command;
    is_in_command = true;

    int status = original_execute_command_internal(command, is_asynchronous, pipe_in, pipe_out, to_close);

    is_in_command = was_in_command;
    loop = outer_loop;
    latest_funcnest = funcnest;
    pop_frames_above(depth, status);
    if (is_function_body && frame_count == depth + 1)
        pop_frame(status, true);
    return status;
}

/* bash has printed any message itself, and does not keep it. So the error is a command's status, or
 * else has no value. */
static void report_fatal(bool has_status)
{
    begin_event(MESSAGE_UNCAUGHT, INNERMOST_PLACE);
    if (has_status)
        put_status(RESULT, "error", last_command_exit_value);
    end_event();
}

WRAP(void, jump_to_top_level, int reason)
{
    /* A subshell that ends so only gives its parent a status. */
    bool is_fatal = is_tracing && is_in_command && subshell_environment == 0;
    if (is_fatal && reason == ERREXIT && last_command_exit_value != 0)
        report_fatal(true);
    else if (is_fatal && reason == FORCE_EOF)
        report_fatal(false);
    /* The loop's command is about to be freed. */
    loop.body = NULL;
    is_in_command = false;
    original_jump_to_top_level(reason);
}
