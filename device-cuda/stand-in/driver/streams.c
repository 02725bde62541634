/* Streams, each a thread that runs its work late, and the events and copies in them. */
#include "stand_in.h"

/* A copy of some rows, or else a host function. */
typedef struct Work {
    struct Work *next;
    Allocation *uses[2];
    char *dst, *src;
    size_t width, rows, dst_pitch, src_pitch;
    void (*function)(void *);
    void *argument;
} Work;

/* Never freed, so that an event can outlive it, and a late use can be told. */
typedef struct Stream {
    struct Stream *next;
    Context *context;
    Work *first, *last;
    long queued, done;
    bool running, destroyed;
} Stream;

typedef struct { Context *context; Stream *stream; long point; } Event;

typedef struct {
    size_t x, y;
    int memory_type;
    void *host;
    CUdeviceptr device;
    void *array;
    size_t pitch;
} Side2d;
typedef struct { Side2d src, dst; size_t width, height; } Copy2d;

static Stream *streams, *legacy_streams[MAX_DEVICES];
static __thread Stream *per_thread_streams[MAX_DEVICES];

static Stream *new_stream(Context *context) {
    Stream *stream = calloc(1, sizeof *stream);
    stream->next = streams;
    stream->context = context;
    return streams = stream;
}

/* Handles up to 2 mean the current context's default streams, which do not wait for each other here. */
static Stream *resolve(const char *function, Stream *stream) {
    if ((uintptr_t)stream > 2) {
        if (stream->destroyed) misuse(function, "the stream has been destroyed");
        return stream;
    }
    Stream **known = ((uintptr_t)stream == 2 ? per_thread_streams : legacy_streams) + current(function)->device;
    return *known ? *known : (*known = new_stream(current(function)));
}

static void *run(void *argument) {
    Stream *stream = argument;
    pthread_mutex_lock(&lock);
    long delay = VALUE("delay_us");
    for (Work *work; (work = stream->first); delay = 0) {
        size_t rows = VALUE("fault") ? 0 : work->rows;
        if (rows) delay += VALUE("copy_us");
        pthread_mutex_unlock(&lock);
        if (delay) usleep(delay);
        if (work->function) work->function(work->argument);
        for (size_t row = 0; row < rows; row++)
            memmove(work->dst + row * work->dst_pitch, work->src + row * work->src_pitch, work->width);
        pthread_mutex_lock(&lock);
        if (!work->function) work->uses[0]->users--, work->uses[1]->users--;
        stream->first = work->next;
        stream->done++;
        free(work);
        pthread_cond_broadcast(&progress);
    }
    stream->running = false;
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void queue(Stream *stream, Work work) {
    Work *it = malloc(sizeof *it);
    *it = work;
    *(stream->first ? &stream->last->next : &stream->first) = it;
    stream->last = it;
    stream->queued++;
    if (stream->running) return;
    pthread_t thread;
    REQUIRE(!pthread_create(&thread, NULL, run, stream), "the host is out of threads");
    pthread_detach(thread);
    stream->running = true;
}

static void wait_for(Stream *stream, long point) {
    while (stream->done < point) pthread_cond_wait(&progress, &lock);
}

void drain(Context *context) {
    for (Stream *it = streams; it; it = it->next)
        if (it->context == context) wait_for(it, it->queued);
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    CALL;
    REQUIRE(flags == 1, "a blocking stream would wait for all work on the legacy one");
    static Stream *latest[MAX_DEVICES];
    Stream **shared = &latest[CURRENT->device];
    *stream = *shared = VALUE("one_queue") && *shared ? *shared : new_stream(CURRENT);
    CURRENT->objects++, LIVE("streams")++;
    return 0;
}

int cuStreamDestroy_v2(Stream *stream) {
    CALL;
    REQUIRE(resolve(__func__, stream) == stream, "it is a default stream");
    stream->destroyed = !VALUE("one_queue");
    stream->context->objects--, LIVE("streams")--;
    return 0;
}

static bool invalidates(Stream *stream) {
    return stream->context->capturing == stream && (stream->context->invalidated = true);
}

int cuStreamQuery(Stream *stream) {
    CALL_OUTSIDE_CAPTURES;
    stream = resolve(__func__, stream);
    if (invalidates(stream)) return CAPTURE_UNSUPPORTED;
    return stream->done < stream->queued ? NOT_READY : VALUE("fault");
}

int cuStreamGetCtx(Stream *stream, Context **context) { CALL; *context = resolve(__func__, stream)->context; return 0; }

int cuStreamSynchronize(Stream *stream) {
    CALL_OUTSIDE_CAPTURES;
    stream = resolve(__func__, stream);
    if (invalidates(stream)) return CAPTURE_UNSUPPORTED;
    wait_for(stream, stream->queued);
    return VALUE("fault");
}

int cuStreamIsCapturing(Stream *stream, int *status) {
    CALL;
    stream = resolve(__func__, stream);
    *status = stream->context->capturing == stream;
    return 0;
}

/* In the global mode, which is PyTorch's. Nothing is recorded, and there is no graph. */
int cuStreamBeginCapture_v2(Stream *stream, int mode) {
    CALL;
    stream = resolve(__func__, stream);
    REQUIRE(!mode && !stream->context->capturing, "another mode, or a second capture");
    stream->context->capturing = stream, stream->context->invalidated = false;
    return 0;
}

int cuStreamEndCapture(Stream *stream, void **graph) {
    CALL;
    stream = resolve(__func__, stream);
    REQUIRE(stream->context->capturing == stream, "it is not capturing");
    stream->context->capturing = *graph = NULL;
    return stream->context->invalidated ? CAPTURE_INVALIDATED : 0;
}

int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    CALL;
    queue(resolve(__func__, stream), (Work){.function = function, .argument = argument});
    return 0;
}

void queue_function(const char *function, void *handle, void (*work)(void *), void *argument) {
    Stream *stream = resolve(function, handle);
    if (stream->context != current(function)) misuse(function, "the stream is of another context");
    queue(stream, (Work){.function = work, .argument = argument});
}

int cuEventCreate(Event **event, unsigned flags) {
    CALL;
    REQUIRE(flags < 4, "bad flags");
    *event = calloc(1, sizeof **event);
    (*event)->context = CURRENT;
    CURRENT->objects++, LIVE("events")++;
    return 0;
}

int cuEventDestroy_v2(Event *event) {
    CALL;
    event->context->objects--, LIVE("events")--;
    free(event);
    return 0;
}

int cuEventRecord(Event *event, Stream *stream) {
    CALL;
    stream = resolve(__func__, stream);
    if (stream->context != event->context) return INVALID_HANDLE;
    event->stream = stream;
    event->point = stream->queued;
    return 0;
}

int cuEventQuery(Event *event) {
    CALL_OUTSIDE_CAPTURES;
    REQUIRE(event->stream, "the event was never recorded");
    return event->stream->done < event->point ? NOT_READY : VALUE("fault");
}

int cuEventSynchronize(Event *event) {
    CALL_OUTSIDE_CAPTURES;
    REQUIRE(event->stream, "the event was never recorded");
    wait_for(event->stream, event->point);
    return VALUE("fault");
}

char *use(const char *function, Allocation **it, CUdeviceptr address, size_t len, Context *here, Context *named) {
    if (!(*it = allocation_at(address))) misuse(function, "pageable or freed memory");
    size_t offset = address - (CUdeviceptr)(*it)->address;
    Context *own = (*it)->context;
    if (len > (*it)->len - offset) misuse(function, "the copy leaves its allocation");
    bool reached = own == here || (*it)->kind == PINNED || (here->reaches[own->device] && !(*it)->pooled);
    if ((*it)->kind == RESERVED) {
        reached = true;
        for (CUdeviceptr at = address; at < address + len;) {
            Piece *piece = piece_at(*it, at);
            if (!piece) misuse(function, "the memory is not mapped");
            reached &= piece->open_to[here->device];
            at = (CUdeviceptr)piece->address + piece->len;
        }
    }
    if (named ? named != own : !reached) misuse(function, "the context cannot reach that memory");
    (*it)->users++;
    return (*it)->bytes + offset;
}

static void copy(const char *function, Stream *stream, Copy2d rows, Context *dst, Context *src) {
    stream = resolve(function, stream);
    if (stream->context != current(function)) misuse(function, "the stream is of another context");
    Work work = {.width = rows.width, .rows = rows.height, .dst_pitch = rows.dst.pitch, .src_pitch = rows.src.pitch};
    work.dst = use(function, &work.uses[0], rows.dst.device, (rows.height - 1) * rows.dst.pitch + rows.width, stream->context, dst);
    work.src = use(function, &work.uses[1], rows.src.device, (rows.height - 1) * rows.src.pitch + rows.width, stream->context, src);
    queue(stream, work);
}

static Copy2d one_row(CUdeviceptr dst, CUdeviceptr src, size_t len) {
    return (Copy2d){.src = {.device = src}, .dst = {.device = dst}, .width = len, .height = 1};
}

int cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t len, Stream *stream) {
    CALL;
    copy(__func__, stream, one_row(dst, src, len), NULL, NULL);
    return 0;
}

int cuMemcpyPeerAsync(CUdeviceptr dst, Context *to, CUdeviceptr src, Context *from, size_t len, Stream *stream) {
    CALL;
    REQUIRE(to && from, "a context is null");
    copy(__func__, stream, one_row(dst, src, len), to, from);
    return 0;
}

int cuMemcpy2DAsync_v2(const Copy2d *rows, Stream *stream) {
    CALL;
    for (const Side2d *side = &rows->src; side <= &rows->dst; side++) {
        REQUIRE(side->memory_type == 4 && !side->x && !side->y, "only unified addresses are stood in for");
        REQUIRE(side->pitch >= rows->width && side->pitch <= MAX_PITCH, "a bad pitch");
    }
    copy(__func__, stream, *rows, NULL, NULL);
    return 0;
}

int cuMemcpyBatchAsync(CUdeviceptr *dsts, CUdeviceptr *srcs, size_t *lens, size_t count, int *attributes,
                       size_t *firsts, size_t attribute_count, size_t *failed, Stream *stream) {
    CALL;
    REQUIRE(VALUE("version") >= 12080 && (uintptr_t)stream > 1, "an older driver, or the legacy stream");
    REQUIRE(count && attribute_count == 1 && !*firsts && *attributes == 1 && failed, "bad attributes");
    REQUIRE(count <= 8192, "drivers have crashed on very long batches");
    /* A batch has no order. */
    while (count--) copy(__func__, stream, one_row(dsts[count], srcs[count], lens[count]), NULL, NULL);
    return 0;
}
