/* Lua's values. */
#include "api.h"

/* A table does not know its size, and is counted at every statement. */
enum { MAX_COUNTED_ITEMS = 256 };

/* The table is on top of the stack. */
static uint64_t count_items(lua_State *lua, int table)
{
    uint64_t count = 0;
    lua_pushnil(lua);
    while (lua_next(lua, table)) {
        if (++count > MAX_COUNTED_ITEMS) {
            lua_settop(lua, table);
            return UNKNOWN_COUNT;
        }
        lua_pop(lua, 1);
    }
    return count;
}

static void put_table(lua_State *lua)
{
    int table = lua_gettop(lua);
    uint64_t count = count_items(lua, table);
    uint64_t length = lua_rawlen(lua, table);
    /* Of a long sequence it is not known whether it has other keys too. */
    bool is_long_sequence = count == UNKNOWN_COUNT && length >= MAX_COUNTED_ITEMS;
    if (length > 0 && (count == length || is_long_sequence)) {
        begin_container(TAG_LIST, length);
        for (uint64_t index = 1; index <= length && begin_item(); index++) {
            lua_rawgeti(lua, table, (long long)index);
            put_lua_value(lua);
            lua_pop(lua, 1);
        }
    } else {
        begin_container(TAG_MAP, count);
        lua_pushnil(lua);
        while (lua_next(lua, table) && begin_item()) {
            lua_pushvalue(lua, -2);
            put_lua_value(lua);
            lua_pop(lua, 1);
            put_lua_value(lua);
            lua_pop(lua, 1);
        }
        lua_settop(lua, table);
    }
    end_container();
}

void put_lua_value(lua_State *lua)
{
    /* A key, a value, and a copy of the key. */
    enum { SLOTS_FOR_TABLE = 3 };
    int type = lua_type(lua, -1);
    if (type == LUA_TNIL) {
        put_literal("nil");
    } else if (type == LUA_TBOOLEAN) {
        put_bool(lua_toboolean(lua, -1));
    } else if (type == LUA_TNUMBER && lua_isinteger(lua, -1)) {
        put_signed(lua_tointegerx(lua, -1, NULL));
    } else if (type == LUA_TNUMBER) {
        put_float(lua_tonumberx(lua, -1, NULL));
    } else if (type == LUA_TSTRING) {
        size_t length;
        const char *bytes = lua_tolstring(lua, -1, &length);
        put_string(TAG_TEXT, bytes, length);
    } else if (type != LUA_TTABLE) {
        put_opaque(lua_typename(lua, type), NULL);
    } else if (lua_checkstack(lua, SLOTS_FOR_TABLE)) {
        put_table(lua);
    } else {
        put_omitted();
    }
}
