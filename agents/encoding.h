/* Between messages.c, which frames each variable, and values.c, which fills it. */
#pragma once

#include "agent.h"

/* The most that one chunk of a capture holds: `MAX_CHUNK_BYTES` in src/vars/value/capture.rs. */
enum { MAX_VALUE_BYTES = 8184 };

/* The next value is written from `start` on, where MAX_VALUE_BYTES are free. */
void begin_value(void *start);
/* Returns the number of its bytes. */
size_t end_value(void);
