/* What the parts of the stand-in share. See ../src/lib.rs for how it behaves. */
#pragma once
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define INTERNAL __attribute__((visibility("hidden")))

typedef unsigned long long CUdeviceptr;
enum {
    INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201, PEER_ACCESS_UNSUPPORTED = 217, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600,
    PEER_ACCESS_ALREADY_ENABLED = 704, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
};
enum { MAX_DEVICES = 8, MAX_PITCH = 0x7fffffff };

typedef struct {
    int device, retained;
    /* Streams, events and allocations, which must be gone before it is. */
    int objects;
    bool reaches[MAX_DEVICES];
    /* The stream that is capturing a graph, if any, and whether a call has invalidated that. */
    void *capturing;
    bool invalidated;
} Context;

/* What `cuMemMap` has put in part of a reservation. */
typedef struct Piece {
    struct Piece *next;
    struct Physical *physical;
    char *address;
    size_t len;
    long id, block;
    int handle_types;
    bool open_to[MAX_DEVICES];
} Piece;

/* Names a memory file of another process. */
typedef union {
    char reserved[64];
    struct { long pid, file, inode, id, device; };
} IpcHandle;

typedef struct Allocation {
    struct Allocation *next;
    enum { DEVICE, PINNED, IMPORTED, RESERVED } kind;
    Context *context;
    /* The address that the program sees, and where the bytes really are. */
    char *address, *bytes;
    size_t len;
    int file, opened;
    long id, origin_pid, origin_id;
    bool pooled;
    Piece *pieces;
    /* Queued copies that use it. */
    long users;
} Allocation;

/* One lock covers everything, and one condition tells of any progress. */
INTERNAL extern pthread_mutex_t lock;
INTERNAL extern pthread_cond_t progress;

INTERNAL extern Allocation *allocations;

INTERNAL long *value(const char *prefix, const char *name);
INTERNAL int begin(const char *function);
INTERNAL void end(const int *);
INTERNAL _Noreturn void misuse(const char *function, const char *what);
INTERNAL Context *current(const char *function);
INTERNAL Allocation *allocation_at(CUdeviceptr address);
INTERNAL Allocation *add(Context *context, int kind, size_t len, int file);
INTERNAL Allocation *exactly(const char *function, CUdeviceptr address, unsigned kind);
INTERNAL void discard(const char *function, Allocation *it);
INTERNAL long new_id(void);
/* A new memory file of `len` bytes that count against a device, or -1 if that has no room. */
INTERNAL int take_memory(int device, size_t len);
INTERNAL void return_memory(int device, size_t len);
INTERNAL IpcHandle name_file(int file, long id, int device);
/* Opens a file that was named so, or gives -1 if it is gone. */
INTERNAL int open_named(const IpcHandle *handle);
INTERNAL Piece *piece_at(Allocation *reservation, CUdeviceptr address);
INTERNAL void drain(Context *context);
/* For a call that a capture forbids to all threads but those in relaxed mode. */
INTERNAL int check_captures(void);
/* Queues `work`, which runs without the lock, on a stream that must be of the current context. */
INTERNAL void queue_function(const char *function, void *stream, void (*work)(void *), void *argument);
/* Where the `len` bytes at `address` really are, if `here` may touch them. It adds a user to `*it`.
   `named` is the context that the caller says the memory is of, if it says one. */
INTERNAL char *use(const char *function, Allocation **it, CUdeviceptr address, size_t len, Context *here, Context *named);

#define VALUE(name) (*value("", name))
#define LIVE(kind) (*value("live:", kind))
#define REQUIRE(condition, what) do { if (!(condition)) misuse(__func__, what); } while (0)
#define CURRENT current(__func__)
/* Starts each function: takes the lock until it returns, counts the call, and fails it if asked. */
#define CALL __attribute__((cleanup(end))) const int failure = begin(__func__); if (failure) return failure
#define CALL_OUTSIDE_CAPTURES CALL; if (check_captures()) return CAPTURE_UNSUPPORTED
