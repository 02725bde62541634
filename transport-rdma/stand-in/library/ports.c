// What a port reports: its speed, its partitions and its GIDs.
#include "stand_in.h"

#include <endian.h>

// The header's function of this name passes the whole structure, under the older type.
int ibv_query_port(struct ibv_context *context, uint8_t number, struct _compat_ibv_port_attr *given) {
    int status = REAL(ibv_query_port)(context, number, given);
    struct ibv_port_attr *port = (struct ibv_port_attr *)given;
    struct card *card = card_of(context);
    if (status) return status;
    port->pkey_tbl_len = value(card, "pkeys") ?: port->pkey_tbl_len;
    port->active_speed = value(card, "speed") ?: port->active_speed;
    return 0;
}

int ibv_query_pkey(struct ibv_context *context, uint8_t number, int index, __be16 *key) {
    struct card *card = card_of(context);
    if (!value(card, "pkeys")) return REAL(ibv_query_pkey)(context, number, index, key);
    char name[32];
    snprintf(name, sizeof name, "pkey%d", index);
    *key = htobe16(value(card, name));
    return 0;
}

// A neighbour's entries come first, and have indices that Soft-RoCE refuses.
ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *entries, size_t room,
                             uint32_t flags, size_t size) {
    size_t others = value(card_of(context), "neighbours");
    if (others >= room) return -EINVAL;
    ssize_t real = REAL(_ibv_query_gid_table)(context, entries + others, room - others, flags, size);
    if (real <= 0) return real;
    for (size_t at = 0; at < others; at++) {
        entries[at] = entries[others];
        entries[at].gid_index = 100 + at;
        entries[at].gid = (union ibv_gid){.raw = {[10] = 0xff, 0xff, 192, 0, 2, 100 + at}};
    }
    return real + others;
}
