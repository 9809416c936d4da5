/* What the files of the Perl agent offer each other. */
#pragma once

#include "api.h"

/* scalars.c: values, read without running any magic. */

/* A scalar, or an array or a hash as a list in parentheses. */
void put_perl_value(PerlInterpreter *perl, const SV *value);
bool is_tied(const SV *container);
/* Null unless the hash has the key. */
SV *fetch_item(PerlInterpreter *perl, SV *hash, const char *key, size_t length);

/* environment.c: each is called before its op runs. */

void before_hash_element(PerlInterpreter *perl);
void before_exists(PerlInterpreter *perl);
void before_multideref(PerlInterpreter *perl);
