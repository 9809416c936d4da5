/* The values of shell variables, read without changing any. */
#include "shell.h"

/* bash gives up on a chain of name references at this length. */
enum { NAMEREF_MAX = 8 };
/* The offset of an array's `num_elements`, before 5.2 and from then on. */
enum { OLD_COUNT_OFFSET = 16, COUNT_OFFSET = 8 };

static bool is_set(const SHELL_VAR *variable)
{
    return variable != NULL && variable->value != NULL && !(variable->attributes & att_invisible);
}

static const SHELL_VAR *find(const char *name)
{
    const SHELL_VAR *variable = var_lookup(name, shell_variables);
    for (int steps = 0; steps < NAMEREF_MAX; steps++) {
        if (!is_set(variable) || !(variable->attributes & att_nameref))
            break;
        variable = var_lookup(variable->value, shell_variables);
    }
    return variable;
}

static void put_text_or_unset(const char *text)
{
    if (text != NULL)
        put_text(text);
    else
        put_literal("<unset>");
}

static int put_element(ARRAY_ELEMENT *element, void *unused __attribute__((unused)))
{
    if (!begin_item())
        return -1;
    put_signed(element->ind);
    put_text_or_unset(element->value);
    return 0;
}

static void put_array(void *array)
{
    size_t offset = stepdiff_mailbox.version >= 502 ? COUNT_OFFSET : OLD_COUNT_OFFSET;
    begin_container(TAG_ORDERED_MAP, FIELD_AT(uint32_t, array, offset));
    array_walk(array, put_element, NULL);
    end_container();
}

static void put_associative_array(const HASH_TABLE *table)
{
    begin_container(TAG_MAP, (uint64_t)table->nentries);
    int left = table->nentries;
    for (int bucket = 0; bucket < table->nbuckets && left > 0; bucket++) {
        for (BUCKET_CONTENTS *entry = table->bucket_array[bucket]; entry; entry = entry->next) {
            left = begin_item() ? left - 1 : -1;
            if (left < 0)
                break;
            put_text(entry->key);
            put_text_or_unset(entry->data);
        }
    }
    end_container();
}

static void put_all_arguments(void)
{
    size_t first_ones = 0;
    while (first_ones + 1 < COUNT_OF(dollar_vars) && dollar_vars[first_ones + 1] != NULL)
        first_ones++;
    size_t count = first_ones;
    for (const WORD_LIST *rest = rest_of_args; rest != NULL; rest = rest->next)
        count++;
    begin_container(TAG_TUPLE, count);
    for (size_t index = 1; index <= first_ones && begin_item(); index++)
        put_text(dollar_vars[index]);
    for (const WORD_LIST *rest = rest_of_args; rest != NULL && begin_item(); rest = rest->next)
        put_text(rest->word->word);
    end_container();
}

static void put_named(const char *name)
{
    const SHELL_VAR *variable = find(name);
    if (variable != NULL && variable->dynamic_value != NULL)
        /* Such as RANDOM or SECONDS, whose value is made only when the script asks for it. */
        put_omitted();
    else if (!is_set(variable))
        put_text_or_unset(NULL);
    else if (variable->attributes & att_array)
        put_array(variable->value);
    else if (variable->attributes & att_assoc)
        put_associative_array((HASH_TABLE *)variable->value);
    else
        put_text(variable->value);
}

void put_shell_variable(enum role role, const char *name)
{
    if (!begin_variable(role, name))
        return;
    if (is_equal(name, "$@"))
        put_all_arguments();
    else if (name[0] == '$')
        put_text_or_unset(dollar_vars[name[1] - '0']);
    else
        put_named(name);
    end_variable();
}

void put_arguments(void)
{
    for (size_t index = 1; index < COUNT_OF(dollar_vars) && dollar_vars[index] != NULL; index++) {
        char name[] = {'$', (char)('0' + index), '\0'};
        put_shell_variable(PARAMETER, name);
    }
    if (rest_of_args != NULL)
        put_shell_variable(PARAMETER, "$@");
}

static const char *inherited_value(const char *name)
{
    size_t length = length_of(name);
    for (char **entry = shell_environment; entry != NULL && *entry != NULL; entry++) {
        if (starts_with(*entry, name) && (*entry)[length] == '=')
            return *entry + length + 1;
    }
    return NULL;
}

void report_if_inherited(const char *name)
{
    const SHELL_VAR *variable = var_lookup(name, shell_variables);
    if (variable == NULL) {
        if (inherited_value(name) == NULL)
            report_getenv(name, NULL);
    } else if ((variable->attributes & (att_imported | att_array | att_assoc)) == att_imported) {
        const char *inherited = inherited_value(name);
        if (inherited != NULL && is_set(variable) && is_equal(inherited, variable->value))
            report_getenv(name, inherited);
    }
}

const char *first_item_of(const char *name)
{
    const SHELL_VAR *variable = var_lookup(name, global_variables);
    if (variable == NULL || variable->value == NULL || !(variable->attributes & att_array))
        return NULL;
    return array_reference(variable->value, 0);
}
