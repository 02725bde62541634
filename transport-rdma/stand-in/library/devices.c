// The list of devices, and what each reports.
#include "stand_in.h"

// A device as the program sees it.
struct alias {
    struct ibv_device device;
    struct ibv_device *real;
};

static struct card *_Atomic cards;

struct card *card_of(struct ibv_context *context) {
    struct card *card = cards;
    while (card && card->context != context) card = card->next;
    return card;
}

// The real list is never freed, so its devices stay valid.
struct ibv_device **ibv_get_device_list(int *len) {
    int found = 0, wanted = value(NULL, "cards");
    struct ibv_device **real = REAL(ibv_get_device_list)(&found);
    if (!real) return NULL;
    int total = wanted && found ? wanted : found;
    struct ibv_device **list = calloc(total + 1, sizeof *list);
    for (int at = 0; at < total; at++) {
        struct alias *alias = malloc(sizeof *alias);
        alias->real = real[wanted ? 0 : at];
        alias->device = *alias->real;
        if (wanted) snprintf(alias->device.name, sizeof alias->device.name, "card%d", at);
        if (value(NULL, "iwarp")) alias->device.transport_type = IBV_TRANSPORT_IWARP;
        list[at] = &alias->device;
    }
    if (len) *len = total;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {
    for (struct ibv_device **at = list; *at; at++) free(*at);
    free(list);
}

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    struct ibv_context *context = REAL(ibv_open_device)(((struct alias *)device)->real);
    if (!context) return NULL;
    struct card *card = calloc(1, sizeof *card);
    strcpy(card->name, device->name);
    card->context = context;
    card->real = context->ops;
    card->reads_empty_list = value(card, "reads_empty_list");
    // Inline functions call these directly.
    context->ops.post_send = post_send;
    context->ops.post_recv = post_recv;
    if (!value(card, "windows")) context->ops.alloc_mw = NULL;
    context->num_comp_vectors = value(card, "vectors") ?: context->num_comp_vectors;
    // The newest comes first, so it hides a closed context that had the same address.
    static pthread_mutex_t adding = PTHREAD_MUTEX_INITIALIZER;
    pthread_mutex_lock(&adding);
    card->next = cards;
    cards = card;
    pthread_mutex_unlock(&adding);
    return context;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attributes) {
    int status = REAL(ibv_query_device)(context, attributes);
    struct card *card = card_of(context);
    if (status || !card) return status;
    attributes->vendor_id = value(card, "vendor") ?: attributes->vendor_id;
    if (value(card, "max_sge")) attributes->max_sge = attributes->max_sge_rd = value(card, "max_sge");
    return 0;
}
