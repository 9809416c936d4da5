typedef struct { char tag; int values[2]; } pair_t;
enum colour { RED, GREEN = 5, BLUE };
inline int LAST = BLUE + 1;
translator pair_t < int n > { tag = 'x'; };
pair_t pair;

BEGIN
{
    pair.values[1] = LAST;
    this->copy = (pair_t *)alloca(sizeof (pair_t));
    this->copy->values[0] = pair.values[1] * 2;
    printf("%d %d %d %c\n", this->copy->values[0], sizeof (pair_t), offsetof(pair_t, values), xlate < pair_t > (1).tag);
    exit(0);
}
