// Settings and counters, and getting between a program and the real library.
#include "stand_in.h"

#include <dlfcn.h>

static const char *const CARDS[][2] = {
    {"rxe", ""},
    {"mlx5", "vendor=0x02c9,max_sge=30,max_inline=828,vectors=8,pins_queues=1,dma_buf=1"},
    {"irdma", "vendor=0x8086,max_sge=13,max_inline=101,reads_empty_list=1"},
    {"bnxt_re", "vendor=0x14e4,max_sge=6,max_inline=96,windows=0,dma_buf=1"},
    {"efa", "vendor=0x1d0f,max_sge=2,reliable=0,windows=0"},
};

static struct entry {
    char *name;
    long number;
    struct entry *next;
} *buckets[256];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

// The caller holds the lock.
static struct entry *find(const char *name, int create) {
    unsigned char hash = 0;
    for (const char *at = name; *at; at++) hash = hash * 31 + *at;
    for (struct entry *it = buckets[hash]; it; it = it->next)
        if (!strcmp(it->name, name)) return it;
    if (!create) return NULL;
    struct entry *made = malloc(sizeof *made);
    *made = (struct entry){strdup(name), 0, buckets[hash]};
    return buckets[hash] = made;
}

static struct entry *find_for(const struct card *card, const char *name, int create) {
    if (!card) return NULL;
    char own[256];
    snprintf(own, sizeof own, "%s:%s", name, card->name);
    return find(own, create);
}

long value(const struct card *card, const char *name) {
    pthread_mutex_lock(&lock);
    struct entry *found = find_for(card, name, 0) ?: find(name, 0);
    long number = found ? found->number : 0;
    pthread_mutex_unlock(&lock);
    return number;
}

static void change(const struct card *card, const char *name, long keep, long more) {
    pthread_mutex_lock(&lock);
    struct entry *both[] = {find(name, 1), find_for(card, name, 1)};
    for (int at = 0; at < 2 && both[at]; at++) both[at]->number = both[at]->number * keep + more;
    pthread_mutex_unlock(&lock);
}

void record(const struct card *card, const char *name, long number) { change(card, name, 0, number); }
void count(const struct card *card, const char *name, long more) { change(card, name, 1, more); }

int refusal(const struct card *card, const char *function) {
    char name[64];
    snprintf(name, sizeof name, "calls:%s", function);
    count(card, name, 1);
    snprintf(name, sizeof name, "fail:%s", function);
    return errno = value(card, name);
}

void verbs_stand_in_set(const char *name, long number) { record(NULL, name, number); }
long verbs_stand_in_get(const char *name) { return value(NULL, name); }

static void parse(const char *list) {
    char *copy = strdup(list), *rest = copy;
    for (char *item; (item = strsep(&rest, ","));) {
        char *equals = strchr(item, '=');
        if (equals) {
            *equals = 0;
            record(NULL, item, strtol(equals + 1, NULL, 0));
        } else if (*item) {
            size_t at = 0, known = sizeof CARDS / sizeof *CARDS;
            while (at < known && strcmp(CARDS[at][0], item)) at++;
            if (at == known) {
                fprintf(stderr, "verbs stand-in: there is no card %s\n", item);
                abort();
            }
            parse(CARDS[at][1]);
        }
    }
    free(copy);
}

__attribute__((constructor)) static void configure(void) {
    parse("reliable=1,windows=1,copy_on_fork=1");
    parse(getenv("VERBS_STAND_IN") ?: "");
}

void *real_function(const char *name) { return dlsym(RTLD_NEXT, name); }

// Whoever opens libibverbs gets this library, which has the real one behind it. It cannot simply
// take that name: the providers need the real one under it.
void *dlopen(const char *file, int flags) {
    Dl_info self;
    if (file && !strcmp(file, "libibverbs.so.1") && dladdr(buckets, &self)) file = self.dli_fname;
    return REAL(dlopen)(file, flags);
}
