/* The state of the simulated RDMA card, which is built as a stand-in for libibverbs.so.1.
 *
 * card_setup.c makes and destroys its objects, and card.c posts and completes requests. card_wire.c
 * times them, card_memory.c has the regions, and card_bytes.c moves the bytes.
 *
 * Device n of one process is cabled to device n of another, or to itself. What both ends of a cable
 * need is in shared memory. That memory and the event descriptors are made by card_start, so the
 * ends must be forked after it. A request is checked and moved when it is posted.
 */

#include <infiniband/verbs.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/types.h>
#include <time.h>

#pragma GCC visibility push(hidden)

enum {
    MAX_DEVICES = 8,
    MAX_CQS = 16, /* on one cable, both ends together */
    MAX_QPS = 64, /* likewise */
    MAX_CQ_DEPTH = 1 << 16,
    MAX_QUEUE_DEPTH = 1 << 14,
    MAX_REGIONS = 1 << 16,
    MAX_READS = 16, /* in flight on a queue pair */
    INBOX_BYTES = 1 << 20,
    SLOTS = 1 << 21,
};

typedef uint64_t Time; /* picoseconds since card_start */

typedef struct {
    Time due;
    uint64_t order; /* among completions that are due together */
    uint64_t wr_id;
    uint64_t retires; /* of a send: its position in the send queue */
    uint32_t length, immediate;
    uint16_t qp;
    uint8_t opcode, status;
} Completion;

/* A completion queue together with its channel. */
typedef struct {
    bool used;
    bool armed;    /* and no event is scheduled for that yet */
    int fd;        /* the same in every process: a timerfd, or an eventfd if the card is idle */
    Time event_at; /* of the event that is scheduled or unread, or else 0 */
    uint32_t depth, count;
    Completion heap[MAX_CQ_DEPTH]; /* the earliest is first; some are not due yet */
} Cq;

typedef struct {
    uint32_t number, peer; /* number is 0 if the slot is free, and else the slot modulo MAX_QPS */
    pid_t process;
    enum ibv_qp_state state;
    struct ibv_qp_cap cap;
    bool signal_all;
    Cq *send_cq, *recv_cq;
    uint32_t domain;
    int access;                      /* what its peer may do */
    int max_reads, max_peer_reads;   /* in flight */
    int direction;                   /* in which it sends */
    bool faulted;                    /* a request has failed, so later ones are flushed */
    Time last_sent, last_answered;   /* when its last request left, and its last read's bytes */
    Time last_due, last_arrival;     /* each of its two queues completes in order */
    Time read_ends[MAX_READS];       /* of its last reads */
    uint64_t reads_posted, sends_posted, sends_retired, receives_posted, receives_used;
    uint64_t inbox_written;
    uint64_t receive_ids[MAX_QUEUE_DEPTH];
    char inbox[INBOX_BYTES]; /* frames from another process, until a completion is polled */
} Qp;

typedef struct {
    uint64_t start, length;
    uint32_t key, domain; /* key is 0 if the slot is free, and else the slot modulo MAX_REGIONS */
    int access;
} Region;

typedef struct { uint32_t lap : 11, used : 21; } Slot;
typedef struct { uint64_t first_free; Slot slots[SLOTS]; } Wire;

typedef struct {
    _Alignas(64) atomic_bool locked; /* guards all of the cable's state */
    uint64_t completions;
    uint32_t qps_made, domains_made, last_key;
    Cq cqs[MAX_CQS];
    Qp qps[MAX_QPS];
    Region regions[MAX_REGIONS];
    Wire wires[2]; /* one for each direction */
} Cable;

/* What one process holds. Each begins with the structure that libibverbs would return. */
typedef struct { struct ibv_context verbs; Cable *cable; } Context;
typedef struct { struct ibv_comp_channel verbs; Cq *cq; struct ibv_cq *handle; } Channel;
typedef struct { struct ibv_qp verbs; Qp *qp; } QpHandle;

extern Cable *cables;
extern int device_count;
extern Time byte_time, latency;
extern bool moves_all;
extern const struct ibv_context_ops operations;

void fail(Cable *cable, Qp *qp);
void drop_completions(Cq *cq, uint16_t qp);
void cancel_event(Cq *cq);
bool key_opens(Cable *cable, Qp *qp, uint32_t key, uint64_t start, uint64_t length, int access);
Time due_time(Cable *cable, Qp *qp, Time time, const struct ibv_send_wr *wr, uint64_t length);
void move_bytes(Qp *qp, Qp *peer, const struct ibv_send_wr *wr, uint64_t length);
void empty_inbox(Qp *qp);

#pragma GCC visibility pop

#define REQUIRE(condition, complaint) \
    ((condition) ? (void)0 : (fputs("simulated card: " complaint "\n", stderr), abort()))

static inline void *zeroed(size_t size) {
    void *memory = calloc(1, size);
    REQUIRE(memory, "out of memory");
    return memory;
}

static inline uint64_t clock_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static inline bool is_idle(void) { return byte_time == 0; }

static inline Time later(Time a, Time b) { return a > b ? a : b; }

static inline Time earlier(Time a, Time b) { return a < b ? a : b; }

static inline Cq *cq_of(struct ibv_cq *cq) { return ((Channel *)cq->channel)->cq; }

static inline Qp *qp_of(struct ibv_qp *qp) { return ((QpHandle *)qp)->qp; }

/* It spins, because sleeping would cost far more than any holder takes. */
static inline Cable *lock(struct ibv_context *context) {
    Cable *cable = ((Context *)context)->cable;
    while (atomic_exchange_explicit(&cable->locked, true, memory_order_acquire))
        for (int spins = 1; atomic_load_explicit(&cable->locked, memory_order_relaxed); spins++)
            if (spins % 16384 == 0)
                sched_yield(); /* the holder may be a thread on this core */
    return cable;
}

static inline void unlock(Cable *cable) {
    atomic_store_explicit(&cable->locked, false, memory_order_release);
}
