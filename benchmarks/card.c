/* The simulated card's requests, completions and events. card.h has the overview.
 *
 * The card has no thread. Posting works out when a request will end, and queues its completions
 * with that time. Polling shows those that are due, and a timer is the completion event.
 *
 * An idle card is the same with the clock stopped: all is due at once, and an eventfd is the event.
 */

#include "card.h"

#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/timerfd.h>
#include <unistd.h>

enum { AT_ONCE = 1 };          /* the earliest Time, since 0 means none */
enum { RETRYING = 100000 };    /* latencies, before a request that nobody hears fails */

Cable *cables;
int device_count;
Time byte_time, latency;
bool moves_all;
static uint64_t started_ns;

static Time now(void) {
    return is_idle() ? AT_ONCE : (clock_ns(CLOCK_MONOTONIC) - started_ns) * 1000;
}

/* Call it before any verb, and again for a new card. With 0 Gb/s the card is idle. */
void card_start(int devices, int gigabits, int latency_ns, int moves_all_bytes) {
    REQUIRE(1 <= devices && devices <= MAX_DEVICES, "cannot start so");
    REQUIRE(!gigabits || 8000 % gigabits == 0, "a byte must take a whole number of picoseconds");
    for (Cable *cable = cables; cable < cables + device_count; cable++)
        for (Cq *cq = cable->cqs; cq < cable->cqs + MAX_CQS; cq++)
            close(cq->fd);
    if (cables)
        munmap(cables, device_count * sizeof(Cable));
    device_count = devices;
    byte_time = gigabits ? 8000 / gigabits : 0;
    latency = latency_ns * 1000ull;
    moves_all = moves_all_bytes;
    started_ns = clock_ns(CLOCK_MONOTONIC) - 1;
    int flags = MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE;
    cables = mmap(NULL, devices * sizeof(Cable), PROT_READ | PROT_WRITE, flags, -1, 0);
    REQUIRE(cables != MAP_FAILED, "cannot map its memory");
    for (Cable *cable = cables; cable < cables + devices; cable++)
        for (Cq *cq = cable->cqs; cq < cable->cqs + MAX_CQS; cq++) {
            cq->fd = is_idle() ? eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)
                               : timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);
            REQUIRE(cq->fd >= 0, "cannot make a file descriptor");
        }
}

/* Events */

static void set_event(Cq *cq, Time time) {
    cq->event_at = time;
    if (is_idle()) {
        eventfd_write(cq->fd, 1);
        return;
    }
    uint64_t ns = started_ns + (time + 999) / 1000;
    struct itimerspec timer = {.it_value = {ns / 1000000000, ns % 1000000000}};
    timerfd_settime(cq->fd, TFD_TIMER_ABSTIME, &timer, NULL);
}

static void schedule_event(Cq *cq) {
    if (cq->armed && cq->count && !cq->event_at) {
        cq->armed = false;
        set_event(cq, cq->heap[0].due);
    }
}

void cancel_event(Cq *cq) {
    eventfd_t unused;
    if (is_idle())
        eventfd_read(cq->fd, &unused);
    else
        timerfd_settime(cq->fd, 0, &(struct itimerspec){0}, NULL);
    cq->armed = false;
    cq->event_at = 0;
}

static int req_notify_cq(struct ibv_cq *handle, int solicited_only) {
    Cable *cable = lock(handle->context);
    Cq *cq = cq_of(handle);
    if (cq->event_at <= now()) { /* or else it is armed already */
        cq->armed = true;
        schedule_event(cq);
    }
    unlock(cable);
    return 0;
}

/* It never blocks. */
int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **handle, void **context) {
    uint64_t unused;
    if (read(channel->fd, &unused, sizeof(unused)) < 0)
        return -1;
    *handle = ((Channel *)channel)->handle;
    *context = (*handle)->cq_context;
    Cable *cable = lock(channel->context);
    cq_of(*handle)->event_at = 0;
    schedule_event(cq_of(*handle));
    unlock(cable);
    return 0;
}

/* Completions */

static bool precedes(const Completion *a, const Completion *b) {
    return a->due != b->due ? a->due < b->due : a->order < b->order;
}

static void insert(Cq *cq, Completion completion) {
    uint32_t hole = cq->count++;
    for (; hole && precedes(&completion, &cq->heap[(hole - 1) / 2]); hole = (hole - 1) / 2)
        cq->heap[hole] = cq->heap[(hole - 1) / 2];
    cq->heap[hole] = completion;
}

static Completion pop(Cq *cq) {
    Completion first = cq->heap[0], last = cq->heap[--cq->count];
    uint32_t hole = 0;
    for (uint32_t child; (child = 2 * hole + 1) < cq->count; hole = child) {
        child += child + 1 < cq->count && precedes(&cq->heap[child + 1], &cq->heap[child]);
        if (precedes(&last, &cq->heap[child]))
            break;
        cq->heap[hole] = cq->heap[child];
    }
    cq->heap[hole] = last;
    return first;
}

/* Those not yet due take room too, since a program cannot count on polling before they are. */
static void push(Cable *cable, Cq *cq, Completion completion) {
    REQUIRE(cq->count < cq->depth, "a completion queue overflowed");
    completion.order = cable->completions++;
    insert(cq, completion);
    if (completion.due < cq->event_at)
        set_event(cq, completion.due);
    schedule_event(cq);
}

void drop_completions(Cq *cq, uint16_t qp) {
    uint32_t count = cq->count;
    cq->count = 0;
    for (uint32_t index = 0; index < count; index++)
        if (cq->heap[index].qp != qp)
            insert(cq, cq->heap[index]);
}

static int poll_cq(struct ibv_cq *handle, int limit, struct ibv_wc *polled) {
    Cable *cable = lock(handle->context);
    Cq *cq = cq_of(handle);
    int count = 0;
    Time time = cq->count ? now() : 0;
    while (count < limit && cq->count && cq->heap[0].due <= time) {
        Completion done = pop(cq);
        Qp *qp = &cable->qps[done.qp];
        if (done.retires)
            qp->sends_retired = done.retires;
        if (done.status)
            fail(cable, qp);
        if (done.opcode == IBV_WC_RECV_RDMA_WITH_IMM)
            empty_inbox(qp);
        polled[count++] = (struct ibv_wc){
            .wr_id = done.wr_id,
            .status = done.status,
            .opcode = done.opcode,
            .byte_len = done.length,
            .imm_data = done.immediate,
            .qp_num = qp->number,
            .wc_flags = done.opcode == IBV_WC_RECV_RDMA_WITH_IMM ? IBV_WC_WITH_IMM : 0,
        };
    }
    unlock(cable);
    return count;
}

/* Receives */

static Completion use_receive(Qp *qp, Time due) {
    REQUIRE(qp->receives_used < qp->receives_posted, "a frame found no receive posted");
    uint64_t id = qp->receive_ids[qp->receives_used++ % qp->cap.max_recv_wr];
    return (Completion){.due = due, .wr_id = id, .qp = qp->number % MAX_QPS};
}

/* Put it in the error state, and flush its receives. */
void fail(Cable *cable, Qp *qp) {
    qp->state = IBV_QPS_ERR;
    while (qp->receives_used < qp->receives_posted) {
        Completion flushed = use_receive(qp, later(now(), qp->last_arrival));
        flushed.status = IBV_WC_WR_FLUSH_ERR;
        push(cable, qp->recv_cq, flushed);
    }
}

static int post_recv(struct ibv_qp *handle, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused) {
    Cable *cable = lock(handle->context);
    Qp *qp = qp_of(handle);
    for (; wr; wr = wr->next) {
        uint64_t waiting = qp->receives_posted - qp->receives_used;
        REQUIRE(waiting < qp->cap.max_recv_wr, "a receive queue overflowed");
        qp->receive_ids[qp->receives_posted++ % qp->cap.max_recv_wr] = wr->wr_id;
    }
    if (qp->state == IBV_QPS_ERR)
        fail(cable, qp);
    unlock(cable);
    return 0;
}

/* Sends */

static void deliver(Cable *cable, Qp *qp, Qp *peer, uint32_t immediate, uint32_t length) {
    Completion arrival = use_receive(peer, peer->last_arrival = qp->last_due);
    arrival.opcode = IBV_WC_RECV_RDMA_WITH_IMM;
    arrival.immediate = immediate;
    arrival.length = length;
    push(cable, peer->recv_cq, arrival);
}

static enum ibv_wc_status check(
    Cable *cable, Qp *qp, Qp *peer, const struct ibv_send_wr *wr, uint64_t length
) {
    bool reads = wr->opcode == IBV_WR_RDMA_READ, is_inline = wr->send_flags & IBV_SEND_INLINE;
    int local = reads ? IBV_ACCESS_LOCAL_WRITE : 0;
    int remote = reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    REQUIRE(!is_inline || (!reads && length <= qp->cap.max_inline_data), "it cannot go inline");
    if (qp->state == IBV_QPS_ERR || qp->faulted)
        return IBV_WC_WR_FLUSH_ERR;
    for (const struct ibv_sge *part = wr->sg_list; part < wr->sg_list + wr->num_sge; part++)
        if (!is_inline && !key_opens(cable, qp, part->lkey, part->addr, part->length, local))
            return IBV_WC_LOC_PROT_ERR;
    if (peer->number != qp->peer || peer->state == IBV_QPS_ERR)
        return IBV_WC_RETRY_EXC_ERR;
    bool may_read = 0 < qp->max_reads && qp->max_reads <= peer->max_peer_reads;
    if (!(peer->access & remote) || (reads && !may_read))
        return IBV_WC_REM_INV_REQ_ERR;
    if (!key_opens(cable, peer, wr->wr.rdma.rkey, wr->wr.rdma.remote_addr, length, remote))
        return IBV_WC_REM_ACCESS_ERR;
    return IBV_WC_SUCCESS;
}

static int post_send(struct ibv_qp *handle, struct ibv_send_wr *wr, struct ibv_send_wr **refused) {
    Cable *cable = ((Context *)handle->context)->cable;
    Qp *qp = qp_of(handle), *peer = &cable->qps[qp->peer % MAX_QPS];
    /* The other core wrote these last. Fetched in turn, each would take as long as a doorbell. */
    void *shared[] = {cable, &peer->receives_used, &peer->last_arrival, peer->inbox, peer->recv_cq};
    for (size_t index = 0; index < sizeof(shared) / sizeof(*shared); index++)
        __builtin_prefetch(shared[index], 1);
    lock(handle->context);
    REQUIRE(qp->state >= IBV_QPS_RTS, "a send was posted before connecting");
    for (Time time = now(); wr; wr = wr->next) {
        /* An unsignalled send keeps its slot until a later one's completion is polled. */
        uint64_t held = qp->sends_posted++ - qp->sends_retired, length = 0;
        REQUIRE(held < qp->cap.max_send_wr, "a send queue overflowed");
        REQUIRE((uint32_t)wr->num_sge <= qp->cap.max_send_sge, "a request has too many parts");
        bool reads = wr->opcode == IBV_WR_RDMA_READ;
        bool frame = wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
        REQUIRE(reads || frame || wr->opcode == IBV_WR_RDMA_WRITE, "it only reads and writes");
        for (int part = 0; part < wr->num_sge; part++)
            length += wr->sg_list[part].length;
        enum ibv_wc_status status = check(cable, qp, peer, wr, length);
        Time due = time + (status == IBV_WC_RETRY_EXC_ERR ? RETRYING : 1) * latency;
        if (!status && !is_idle())
            due = due_time(cable, qp, time, wr, length);
        qp->last_due = later(qp->last_due, due);
        if (!status)
            move_bytes(qp, peer, wr, length);
        if (!status && frame)
            deliver(cable, qp, peer, wr->imm_data, length);
        if (status || qp->signal_all || wr->send_flags & IBV_SEND_SIGNALED)
            push(cable, qp->send_cq, (Completion){
                .due = qp->last_due,
                .wr_id = wr->wr_id,
                .retires = qp->sends_posted,
                .length = length,
                .qp = qp->number % MAX_QPS,
                .opcode = reads ? IBV_WC_RDMA_READ : IBV_WC_RDMA_WRITE,
                .status = status,
            });
        qp->faulted |= status != IBV_WC_SUCCESS;
        if (status == IBV_WC_REM_INV_REQ_ERR || status == IBV_WC_REM_ACCESS_ERR)
            fail(cable, peer);
    }
    unlock(cable);
    return 0;
}

const struct ibv_context_ops operations = {
    .poll_cq = poll_cq,
    .req_notify_cq = req_notify_cq,
    .post_send = post_send,
    .post_recv = post_recv,
};
