/* The state of the simulated RDMA card, which is built as a stand-in for libibverbs.so.1.
 *
 * card_setup.c makes and destroys its objects, and card.c posts and completes requests.
 *
 * Device n of one process is cabled to device n of another, or to itself. What both ends of a cable
 * need is in shared memory. That memory and the event descriptors are made by card_start, so the
 * ends must be forked after it. Keys and addresses are not checked, and no path ever fails.
 */

#include <infiniband/verbs.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/types.h>

#pragma GCC visibility push(hidden)

enum {
    MAX_DEVICES = 8,
    MAX_CQS = 16, /* on one cable, both ends together */
    MAX_QPS = 64, /* likewise */
    MAX_CQ_DEPTH = 1 << 16,
    MAX_QUEUE_DEPTH = 1 << 14,
    INBOX_BYTES = 1 << 20,
};

typedef uint64_t Time; /* picoseconds since card_start */

typedef struct {
    Time due;
    uint64_t order; /* among completions that are due together */
    uint64_t wr_id;
    uint64_t retires;     /* of a send: its position in the send queue */
    uint64_t destination; /* of a receive whose payload waits in the inbox, or else 0 */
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
    int direction;               /* in which it sends */
    Time last_due, last_arrival; /* each of its two queues completes in order */
    uint64_t sends_posted, sends_retired, receives_posted, receives_used;
    uint64_t inbox_written, inbox_read;
    uint64_t receive_ids[MAX_QUEUE_DEPTH];
    char inbox[INBOX_BYTES]; /* payloads from another process, until their completions are polled */
} Qp;

typedef struct {
    _Alignas(64) atomic_bool locked; /* guards all of the cable's state */
    Time free_at[2], charged[2];     /* for each direction */
    uint64_t completions;
    uint32_t qps_made;
    Cq cqs[MAX_CQS];
    Qp qps[MAX_QPS];
} Cable;

/* What one process holds. Each begins with the structure that libibverbs would return. */
typedef struct { struct ibv_context verbs; Cable *cable; } Context;
typedef struct { struct ibv_comp_channel verbs; Cq *cq; struct ibv_cq *handle; } Channel;
typedef struct { struct ibv_qp verbs; Qp *qp; } QpHandle;

extern Cable *cables;
extern int device_count;
extern const struct ibv_context_ops operations;

void flush_receives(Cable *cable, Qp *qp);
void drop_completions(Cq *cq, uint16_t qp);
void cancel_event(Cq *cq);

#pragma GCC visibility pop

#define REQUIRE(condition, complaint) \
    ((condition) ? (void)0 : (fputs("simulated card: " complaint "\n", stderr), abort()))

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
