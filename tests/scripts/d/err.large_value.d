// says: too much to copy
struct large { char bytes[200000000]; };
struct large table[int];
BEGIN { exit(0); }
