/* The Lua agent's way in: a debug hook, which coroutines inherit. */
#include "api.h"

/* What `lua` calls with an error that nothing has caught. Null until the script starts. */
static lua_CFunction *message_handler;

/* Takes the value off the stack. */
static void put_variable(lua_State *lua, enum role role, const char *name)
{
    if (begin_variable(role, name)) {
        put_lua_value(lua);
        end_variable();
    }
    lua_pop(lua, 1);
}

static bool is_standard_global(const char *name)
{
    static const char *const NAMES[] = {
        "_G", "_VERSION", "coroutine", "debug", "io", "math", "os", "package", "string", "table", "utf8",
    };
    for (size_t index = 0; index < COUNT_OF(NAMES); index++) {
        if (is_equal(name, NAMES[index]))
            return true;
    }
    return false;
}

/* Lua does not tell which globals a function uses, so these are all that hold data. */
static void put_globals(lua_State *lua)
{
    if (lua_rawgeti(lua, LUA_REGISTRYINDEX, LUA_RIDX_GLOBALS) == LUA_TTABLE) {
        lua_pushnil(lua);
        while (lua_next(lua, -2)) {
            bool is_data = lua_type(lua, -1) != LUA_TFUNCTION && lua_type(lua, -2) == LUA_TSTRING;
            if (is_data && !is_standard_global(lua_tolstring(lua, -2, NULL)))
                put_variable(lua, GLOBAL, lua_tolstring(lua, -2, NULL));
            else
                lua_pop(lua, 1);
        }
    }
    lua_pop(lua, 1);
}

static void put_upvalues(lua_State *lua, lua_Debug *frame)
{
    lua_getinfo(lua, "f", frame);
    const char *name;
    for (int index = 1; (name = lua_getupvalue(lua, -1, index)) != NULL; index++) {
        if (is_equal(name, "_ENV") || name[0] == '(' || lua_type(lua, -1) == LUA_TFUNCTION)
            lua_pop(lua, 1);
        else
            put_variable(lua, GLOBAL, name);
    }
    lua_pop(lua, 1);
}

/* Lua's own temporaries have names in parentheses. */
static void put_locals(lua_State *lua, const lua_Debug *frame)
{
    const char *name;
    for (int index = 1; (name = lua_getlocal(lua, frame, index)) != NULL; index++) {
        if (name[0] == '(')
            lua_pop(lua, 1);
        else
            put_variable(lua, index <= frame->nparams ? PARAMETER : LOCAL, name);
    }
}

static void put_results(lua_State *lua, lua_Debug *frame)
{
    lua_getinfo(lua, "r", frame);
    if (frame->ntransfer == 0 || !begin_variable(RESULT, "return"))
        return;
    bool are_several = frame->ntransfer > 1;
    if (are_several)
        begin_container(TAG_TUPLE, frame->ntransfer);
    for (int index = 0; index < frame->ntransfer && (!are_several || begin_item()); index++) {
        if (lua_getlocal(lua, frame, frame->ftransfer + index) == NULL) {
            put_omitted();
            continue;
        }
        put_lua_value(lua);
        lua_pop(lua, 1);
    }
    if (are_several)
        end_container();
    end_variable();
}

/* `lua` keeps its message handler on the stack of its own function, which calls the script. */
static void find_message_handler(lua_State *lua)
{
    lua_Debug caller;
    if (!lua_getstack(lua, 1, &caller))
        return;
    for (int index = 1; lua_getlocal(lua, &caller, index) != NULL; index++) {
        if (lua_tocfunction(lua, -1) != NULL)
            message_handler = lua_tocfunction(lua, -1);
        lua_pop(lua, 1);
    }
}

static void report_if_uncaught(lua_State *lua, lua_Debug *frame)
{
    lua_getinfo(lua, "f", frame);
    bool is_handler = message_handler != NULL && lua_tocfunction(lua, -1) == message_handler;
    lua_pop(lua, 1);
    const enum message_kind kinds[] = {MESSAGE_RAISE, MESSAGE_UNCAUGHT};
    for (size_t index = 0; is_handler && index < COUNT_OF(kinds); index++) {
        if (lua_getlocal(lua, frame, 1) == NULL)
            return;
        begin_event(kinds[index], INNERMOST_PLACE);
        put_variable(lua, RESULT, "error");
        end_event();
    }
}

/* A function's name depends on who calls it, so the tracer takes it from the source. */
static function_id function_of(const lua_Debug *frame)
{
    bool is_chunk = frame->linedefined == 0;
    const char *file = frame->source[0] == '@' ? frame->source + 1 : "(string)";
    if (is_equal(frame->source, "=(command line)") || is_equal(frame->source, "=stdin"))
        file = "(command line)";
    uint32_t line = is_chunk ? 1 : (uint32_t)frame->linedefined;
    /* The tracer takes the first that is so marked for the main script. */
    bool is_main = is_chunk && !is_equal(file, "(string)");
    return find_function(file, is_chunk ? "<chunk>" : "", line, is_main);
}

static void on_event(lua_State *lua, lua_Debug *frame)
{
    if (!is_tracing)
        return;
    bool is_call = frame->event == LUA_HOOKCALL || frame->event == LUA_HOOKTAILCALL;
    lua_getinfo(lua, "Slu", frame);
    if (is_equal(frame->what, "C")) {
        if (is_call)
            report_if_uncaught(lua, frame);
        return;
    }
    if (is_call && message_handler == NULL)
        find_message_handler(lua);
    int line = is_call || frame->currentline < 1 ? frame->linedefined : frame->currentline;
    struct place place = {function_of(frame), line > 0 ? (uint32_t)line : 1, (uintptr_t)frame->i_ci, 0};
    if (place.function == NOT_TRACED)
        return;
    bool is_return = frame->event == LUA_HOOKRET;
    begin_event(is_call ? MESSAGE_CALL : is_return ? MESSAGE_RETURN : MESSAGE_STATEMENT, place);
    if (stepdiff_mailbox.value_depth != NO_VALUES) {
        if (is_return)
            put_results(lua, frame);
        put_locals(lua, frame);
        if (!is_call) {
            put_upvalues(lua, frame);
            put_globals(lua);
        }
    }
    end_event();
}

enum { ALL_EVENTS = 1 << LUA_HOOKCALL | 1 << LUA_HOOKRET | 1 << LUA_HOOKLINE };

/* A state has one hook. The script gets it if it asks, and we take it back when it clears it. */
WRAP(void, lua_sethook, lua_State *lua, lua_Hook *hook, int mask, int count)
{
    static const char REASON[] = "the script has called debug.sethook, and its lines are not traced "
                                 "while its own hook is set";
    /* `lua` sets a hook for every event from its handler of SIGINT, where no message may be begun. */
    bool is_interrupt = mask == (ALL_EVENTS | 1 << LUA_HOOKCOUNT) && count == 1;
    if (hook == NULL || mask == 0) {
        original_lua_sethook(lua, on_event, ALL_EVENTS, 0);
        return;
    }
    if (is_tracing && !is_interrupt)
        report_gap(REASON);
    original_lua_sethook(lua, hook, mask, count);
}

WRAP(void, luaL_openlibs, lua_State *lua)
{
    /* Another state may run on another thread. */
    static bool has_state;
    original_luaL_openlibs(lua);
    if (!has_state)
        original_lua_sethook(lua, on_event, ALL_EVENTS, 0);
    has_state = true;
}
