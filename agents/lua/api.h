/* What the agent uses of Lua 5.4, all of which is its public API. */
#pragma once

#include "../agent.h"

typedef struct lua_State lua_State;

typedef struct {
    int event;
    const char *name;
    const char *namewhat;
    const char *what;
    const char *source;
    size_t srclen;
    int currentline;
    int linedefined;
    int lastlinedefined;
    unsigned char nups;
    unsigned char nparams;
    char isvararg;
    char istailcall;
    unsigned short ftransfer;
    unsigned short ntransfer;
    char short_src[60];
    void *i_ci;
} lua_Debug;

typedef void lua_Hook(lua_State *, lua_Debug *);
typedef int lua_CFunction(lua_State *);

enum { LUA_HOOKCALL, LUA_HOOKRET, LUA_HOOKLINE, LUA_HOOKCOUNT, LUA_HOOKTAILCALL };
enum { LUA_TNIL, LUA_TBOOLEAN, LUA_TLIGHTUSERDATA, LUA_TNUMBER, LUA_TSTRING, LUA_TTABLE, LUA_TFUNCTION };
enum { LUA_REGISTRYINDEX = -1001000, LUA_RIDX_GLOBALS = 2 };

IMPORT int lua_getinfo(lua_State *, const char *, lua_Debug *);
IMPORT int lua_getstack(lua_State *, int, lua_Debug *);
IMPORT const char *lua_getlocal(lua_State *, const lua_Debug *, int);
IMPORT const char *lua_getupvalue(lua_State *, int, int);
IMPORT int lua_checkstack(lua_State *, int);
IMPORT int lua_gettop(lua_State *);
IMPORT void lua_settop(lua_State *, int);
IMPORT void lua_pushnil(lua_State *);
IMPORT void lua_pushvalue(lua_State *, int);
IMPORT int lua_next(lua_State *, int);
IMPORT int lua_rawgeti(lua_State *, int, long long);
IMPORT unsigned long long lua_rawlen(lua_State *, int);
IMPORT int lua_type(lua_State *, int);
IMPORT const char *lua_typename(lua_State *, int);
IMPORT int lua_isinteger(lua_State *, int);
IMPORT int lua_toboolean(lua_State *, int);
IMPORT long long lua_tointegerx(lua_State *, int, int *);
IMPORT double lua_tonumberx(lua_State *, int, int *);
IMPORT const char *lua_tolstring(lua_State *, int, size_t *);
IMPORT lua_CFunction *lua_tocfunction(lua_State *, int);

static inline void lua_pop(lua_State *lua, int count)
{
    lua_settop(lua, -count - 1);
}

/* tables.c: the value on top of the stack, read without any metamethod. It stays there. */
void put_lua_value(lua_State *lua);
