// Completion queues, queue pairs and work requests.
#include "stand_in.h"

#include <sys/mman.h>

// No queue pair has this number, so packets for it are dropped.
#define NOBODY 0xfffffe

// A completion queue or a queue pair.
static struct queue {
    void *object;
    struct card *card;
    // Zero for a completion queue.
    uint32_t number;
    struct ibv_mr *pinned;
    struct queue *next;
} *queues;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t ring_bytes(size_t entries, size_t each) {
    size_t bytes = 64;
    while (bytes < entries * each) bytes *= 2;
    return bytes;
}

static void release(struct queue *queue) {
    if (queue->pinned) {
        struct ibv_mr pinned = *queue->pinned;
        count(queue->card, "live:queue_bytes", -(long)pinned.length);
        REAL(ibv_dereg_mr)(queue->pinned);
        REAL(ibv_dealloc_pd)(pinned.pd);
        munmap(pinned.addr, pinned.length);
    }
    free(queue);
}

// Has the kernel pin `bytes`, as it pins a real card's queue. Null if the limit forbids that.
static struct queue *reserve(struct card *card, size_t bytes) {
    struct queue *queue = calloc(1, sizeof *queue);
    queue->card = card;
    if (!value(card, "pins_queues")) return queue;
    bytes = (bytes + 4095) & ~4095ul;
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_pd *domain = REAL(ibv_alloc_pd)(card->context);
    queue->pinned = REAL(ibv_reg_mr_iova2)(domain, memory, bytes, (uintptr_t)memory, 0);
    if (queue->pinned) {
        count(card, "live:queue_bytes", bytes);
        return queue;
    }
    REAL(ibv_dealloc_pd)(domain);
    munmap(memory, bytes);
    free(queue);
    return fail_with(ENOMEM);
}

// `object` may be null, with `errno` set.
static void *keep(struct queue *queue, void *object) {
    if (!object) {
        int cause = errno;
        release(queue);
        return fail_with(cause);
    }
    queue->object = object;
    pthread_mutex_lock(&lock);
    queue->next = queues;
    queues = queue;
    pthread_mutex_unlock(&lock);
    return object;
}

static void forget(void *object) {
    pthread_mutex_lock(&lock);
    struct queue **at = &queues;
    while ((*at)->object != object) at = &(*at)->next;
    struct queue *queue = *at;
    *at = queue->next;
    pthread_mutex_unlock(&lock);
    release(queue);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user,
                             struct ibv_comp_channel *channel, int vector) {
    struct card *card = card_of(context);
    if (vector < 0 || vector >= context->num_comp_vectors) return fail_with(EINVAL);
    char name[32];
    snprintf(name, sizeof name, "vector:%d", vector);
    count(card, name, 1);
    struct queue *queue = reserve(card, ring_bytes(entries + 1, 64));
    return queue ? keep(queue, REAL(ibv_create_cq)(context, entries, user, channel, 0)) : NULL;
}

int ibv_destroy_cq(struct ibv_cq *queue) {
    forget(queue);
    return REAL(ibv_destroy_cq)(queue);
}

// As mlx5 sizes them: each request has room for a bind, and for its segments or inline bytes.
static size_t pair_bytes(const struct ibv_qp_cap *cap) {
    size_t segments = 16 * cap->max_send_sge, inlined = cap->max_inline_data + 4;
    size_t each = (192 + (segments > inlined ? segments : inlined) + 63) & ~63ul;
    return ring_bytes(cap->max_send_wr, each) + ring_bytes(cap->max_recv_wr, 16);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    struct card *card = card_of(domain->context);
    if (refusal(card, "ibv_create_qp")) return NULL;
    if (wanted->qp_type != IBV_QPT_UD && !value(card, "reliable")) return fail_with(EOPNOTSUPP);
    long segments = value(card, "max_sge"), inlined = value(card, "max_inline");
    if (segments && wanted->cap.max_send_sge > segments) return fail_with(EINVAL);
    if (inlined && wanted->cap.max_inline_data > inlined) return fail_with(EINVAL);
    struct queue *queue = reserve(card, pair_bytes(&wanted->cap));
    if (!queue) return NULL;
    struct ibv_qp *pair = REAL(ibv_create_qp)(domain, wanted);
    if (pair) {
        queue->number = pair->qp_num;
        count(card, "live:queue_pairs", 1);
    }
    return keep(queue, pair);
}

int ibv_destroy_qp(struct ibv_qp *pair) {
    struct card *card = card_of(pair->context);
    forget(pair);
    int status = REAL(ibv_destroy_qp)(pair);
    count(card, "live:queue_pairs", -1);
    return status;
}

// Counts the connection if its other end is in this process, and says whether it is cut.
static int is_cut(const struct card *here, uint32_t number) {
    pthread_mutex_lock(&lock);
    struct queue *found = queues;
    while (found && found->number != number) found = found->next;
    const struct card *there = found ? found->card : NULL;
    pthread_mutex_unlock(&lock);
    if (!there) return 0;
    char name[256];
    snprintf(name, sizeof name, "connected:%s:%s", here->name, there->name);
    count(NULL, name, 1);
    snprintf(name, sizeof name, "cut:%s:%s", here->name, there->name);
    if (value(NULL, name)) return 1;
    snprintf(name, sizeof name, "cut:%s:%s", there->name, here->name);
    return value(NULL, name);
}

int ibv_modify_qp(struct ibv_qp *pair, struct ibv_qp_attr *given, int mask) {
    struct card *card = card_of(pair->context);
    struct ibv_qp_attr to = *given;
    if (to.qp_state == IBV_QPS_RTR) {
        if (refusal(card, "ibv_modify_qp")) return errno;
        if (value(NULL, "iwarp")) return errno = EINVAL;
    }
    if (mask & IBV_QP_DEST_QPN && is_cut(card, to.dest_qp_num)) to.dest_qp_num = NOBODY;
    if (mask & IBV_QP_PKEY_INDEX) record(card, "last:pkey_index", to.pkey_index);
    if (value(card, "pkeys")) to.pkey_index = 0;
    if (mask & IBV_QP_AV) {
        record(card, "last:sl", to.ah_attr.sl);
        record(card, "last:traffic_class", to.ah_attr.grh.traffic_class);
        record(card, "last:sgid_index", to.ah_attr.grh.sgid_index);
    }
    if (mask & IBV_QP_TIMEOUT) record(card, "last:timeout", to.timeout);
    if (mask & IBV_QP_RETRY_CNT) {
        record(card, "last:retry_cnt", to.retry_cnt);
        // A card gives up after seven tries, but Soft-RoCE takes 7 to mean never.
        if (to.retry_cnt == 7 && value(card, "vendor")) to.retry_cnt = 6;
    }
    return REAL(ibv_modify_qp)(pair, &to, mask);
}

int post_send(struct ibv_qp *pair, struct ibv_send_wr *list, struct ibv_send_wr **bad) {
    struct card *card = card_of(pair->context);
    long binds = 0, invalidations = 0;
    for (struct ibv_send_wr *it = list; it; it = it->next) {
        invalidations += it->opcode == IBV_WR_LOCAL_INV;
        if (it->opcode != IBV_WR_BIND_MW) continue;
        binds++;
        // Only the low byte of a key is the caller's to choose, and mlx5 binds at most 2 GiB.
        if ((it->bind_mw.rkey ^ it->bind_mw.mw->rkey) >> 8 || it->bind_mw.bind_info.length > 1ul << 31) {
            *bad = it;
            return EINVAL;
        }
    }
    if (binds) count(card, "binds", binds);
    if (binds + invalidations) count(card, "fences", binds + invalidations);
    return card->real.post_send(pair, list, bad);
}

int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *list, struct ibv_recv_wr **bad) {
    struct card *card = card_of(pair->context);
    for (struct ibv_recv_wr *it = list; it && card->reads_empty_list; it = it->next)
        if (it->sg_list) (void)*(volatile uint32_t *)&it->sg_list->length;
    return card->real.post_recv(pair, list, bad);
}
