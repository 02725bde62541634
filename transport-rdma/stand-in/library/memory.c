// Memory regions, and what a `fork` does to them.
#include "stand_in.h"

#include <sys/mman.h>

#define PAGE 4096ul

static struct region {
    struct ibv_mr *real;
    uintptr_t start, end;
    int is_readable;
    struct region *next;
} *regions;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int keeps_from_children, has_registered;

enum ibv_fork_status ibv_is_fork_initialized(void) {
    if (value(NULL, "copy_on_fork")) return IBV_FORK_UNNEEDED;
    return keeps_from_children ? IBV_FORK_ENABLED : IBV_FORK_DISABLED;
}

int ibv_fork_init(void) {
    if (refusal(NULL, "ibv_fork_init")) return errno;
    // Like libibverbs before 51, it does this even where the kernel does not need it.
    if (keeps_from_children) return 0;
    if (has_registered) return EINVAL;
    keeps_from_children = 1;
    return 0;
}

// The pages from `start` to `end` that no region from `others` on touches, as libibverbs counts the
// regions on each page. The caller holds the lock.
static void advise(uintptr_t start, uintptr_t end, const struct region *others, int advice) {
    start &= -PAGE, end = (end + PAGE - 1) & -PAGE;
    for (; others && start < end; others = others->next) {
        uintptr_t from = others->start & -PAGE, to = (others->end + PAGE - 1) & -PAGE;
        if (to <= start || end <= from) continue;
        if (start < from) advise(start, from, others->next, advice);
        start = to;
    }
    if (start < end) madvise((void *)start, end - start, advice);
}

// On an old kernel, the parent's next write to a page moves it to a copy, and the card keeps the
// original. This does that at once, for the whole pages of regions of 1 MiB or more: smaller ones
// are message buffers, which another thread may be writing.
static void after_fork(void) {
    if (ibv_is_fork_initialized() != IBV_FORK_DISABLED) return;
    pthread_mutex_lock(&lock);
    for (struct region *it = regions; it; it = it->next) {
        if (it->end - it->start < 1 << 20) continue;
        uintptr_t start = (it->start + PAGE - 1) & -PAGE, len = (it->end & -PAGE) - start;
        void *copy = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        memcpy(copy, (void *)start, len);
        mremap(copy, len, len, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)start);
    }
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, after_fork, NULL); }

static struct ibv_mr *add(struct ibv_pd *domain, void *address, size_t len, uint64_t iova, int access) {
    struct ibv_mr *real = REAL(ibv_reg_mr_iova2)(domain, address, len, iova, access);
    if (!real) return NULL;
    struct region *region = malloc(sizeof *region);
    int is_readable = !!(access & IBV_ACCESS_REMOTE_READ);
    pthread_mutex_lock(&lock);
    *region = (struct region){real, (uintptr_t)address, (uintptr_t)address + len, is_readable, regions};
    regions = region;
    if (keeps_from_children) advise(region->start, region->end, region->next, MADV_DONTFORK);
    pthread_mutex_unlock(&lock);
    struct card *card = card_of(domain->context);
    count(card, "registrations", 1);
    count(card, "live:registrations", 1);
    count(card, "live:readable", is_readable);
    return real;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *address, size_t len, uint64_t iova,
                                unsigned access) {
    has_registered = 1;
    if (refusal(card_of(domain->context), "ibv_reg_mr")) return NULL;
    return add(domain, address, len, iova, access);
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t len, uint64_t iova,
                                 int file, int access) {
    struct card *card = card_of(domain->context);
    if (refusal(card, "ibv_reg_dmabuf_mr")) return NULL;
    if (!value(card, "dma_buf")) return fail_with(EOPNOTSUPP);
    // The kernel's checks. It allows no windows on a dma-buf.
    if (file < 0 || (offset ^ iova) % PAGE || access & IBV_ACCESS_MW_BIND) return fail_with(EINVAL);
    return add(domain, (void *)iova, len, iova, access);
}

int ibv_dereg_mr(struct ibv_mr *real) {
    struct card *card = card_of(real->context);
    pthread_mutex_lock(&lock);
    struct region **at = &regions;
    while ((*at)->real != real) at = &(*at)->next;
    struct region *region = *at;
    *at = region->next;
    if (keeps_from_children) advise(region->start, region->end, regions, MADV_DOFORK);
    pthread_mutex_unlock(&lock);
    int status = REAL(ibv_dereg_mr)(real);
    count(card, "live:registrations", -1);
    count(card, "live:readable", -region->is_readable);
    free(region);
    return status;
}
