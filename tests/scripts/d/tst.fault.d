// A fault ends its clause, with all that the clause has printed, and no other.
// says: division by 0
BEGIN { zero = 0; printf("lost\n"); trace(1 / zero); }
ERROR { printf("%d\n", arg4 == DTRACEFLT_DIVZERO); }
BEGIN { printf("next\n"); exit(0); }
