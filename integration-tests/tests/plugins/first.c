// The C example as the first release's header made it: its table ends after `release`, where
// other data follows, and it fills in the link as a whole, padding included.
#define tensorlane_plugin example_plugin
#include "../../../examples/c-transport/plugin.c"
#undef tensorlane_plugin

enum { FIRST_TRANSPORT_SIZE = 120, FIRST_LINK_PADDING = 532 };

static tl_status first_connect(void *context, const tl_pairing *pairing, tl_link *link, tl_text *error) {
    memset((char *)link + FIRST_LINK_PADDING, 0xff, 4);
    return transport.connect(context, pairing, link, error);
}

static tl_status first_init(tl_instance *instance, tl_text *error) {
    static tl_transport first;
    if (!first.size) {
        memset(&first, 0xff, sizeof first);
        memcpy(&first, &transport, FIRST_TRANSPORT_SIZE);
        first.size = FIRST_TRANSPORT_SIZE, first.connect = first_connect;
    }
    instance->transport = &first;
    return TL_OK;
}

const tl_plugin *tensorlane_plugin(uint32_t abi_version) {
    static const tl_plugin plugin = {.size = sizeof plugin, .abi_version = 1, .init = first_init};
    return &plugin;
}
