// What the files of the verbs stand-in share. ../README.md describes it.
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The header makes macros of these, and the stand-in defines the functions behind them.
#undef ibv_query_port
#undef ibv_reg_mr

#define INTERNAL __attribute__((visibility("hidden")))

// The real library's function of that name.
INTERNAL void *real_function(const char *name);
#define REAL(name) ((__typeof__(&name))real_function(#name))

// An open device. It is never freed.
struct card {
    char name[IBV_SYSFS_NAME_MAX];
    struct ibv_context *context;
    struct ibv_context_ops real;
    int reads_empty_list;
    struct card *next;
};
INTERNAL struct card *card_of(struct ibv_context *context);

// `card` may be null in each of these.
INTERNAL long value(const struct card *card, const char *name);
INTERNAL void record(const struct card *card, const char *name, long number);
INTERNAL void count(const struct card *card, const char *name, long more);
// Counts a call, and returns the error number that it is to fail with, which is also put in `errno`.
INTERNAL int refusal(const struct card *card, const char *function);

INTERNAL int post_send(struct ibv_qp *pair, struct ibv_send_wr *list, struct ibv_send_wr **bad);
INTERNAL int post_recv(struct ibv_qp *pair, struct ibv_recv_wr *list, struct ibv_recv_wr **bad);

static inline void *fail_with(int number) {
    errno = number;
    return NULL;
}
