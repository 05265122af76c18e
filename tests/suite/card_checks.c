/* Checks of the benchmarks' simulated card. test_simulated_card.py builds and runs them. */

#include "card.h"

#include <assert.h>
#include <string.h>

void card_start(int devices, int gigabits, int latency_ns, int moves_all);

enum { SIZE = 1 << 20, LATENCY_NS = 5000, LOCAL = IBV_ACCESS_LOCAL_WRITE };
enum { READABLE = IBV_ACCESS_REMOTE_READ, WRITABLE = LOCAL | IBV_ACCESS_REMOTE_WRITE };

static _Alignas(4096) char near[SIZE], far[SIZE];
static struct ibv_pd *domain;
static struct ibv_cq *cq;

/* A queue pair that is connected to itself. */
static struct ibv_qp *connected(int reads) {
    struct ibv_qp_init_attr settings = {.send_cq = cq, .recv_cq = cq, .cap = {64, 4, 1}};
    struct ibv_qp *qp = ibv_create_qp(domain, &settings);
    struct ibv_qp_attr route = {
        .qp_state = IBV_QPS_RTS, .dest_qp_num = qp->qp_num, .qp_access_flags = READABLE | WRITABLE,
        .max_rd_atomic = reads, .max_dest_rd_atomic = reads,
    };
    ibv_modify_qp(qp, &route, -1);
    return qp;
}

static uint32_t key(char *memory, int access) {
    return ibv_reg_mr(domain, memory, SIZE, access)->rkey;
}

static void post(struct ibv_qp *qp, int opcode, uint32_t lkey, uint32_t rkey, int at, int length) {
    struct ibv_sge part = {(uintptr_t)near, length, lkey};
    struct ibv_send_wr *refused, wr = {
        .sg_list = &part, .num_sge = 1, .opcode = opcode, .send_flags = IBV_SEND_SIGNALED,
        .wr.rdma = {(uintptr_t)far + at, rkey},
    };
    ibv_post_send(qp, &wr, &refused);
}

static int next_status(void) {
    struct ibv_wc completion;
    while (!ibv_poll_cq(cq, 1, &completion))
        continue;
    return completion.status;
}

/* Of 8 bytes on a new queue pair. After a failure, it must flush the next request. */
static int status(int opcode, uint32_t lkey, uint32_t rkey, int offset) {
    struct ibv_qp *qp = connected(1);
    post(qp, opcode, lkey, rkey, offset, 8);
    post(qp, opcode, 0, 0, 0, 0);
    int first = next_status();
    assert(next_status() == (first ? IBV_WC_WR_FLUSH_ERR : IBV_WC_SUCCESS));
    return first;
}

static void check_keys(void) {
    uint32_t local = key(near, LOCAL), writable = key(far, WRITABLE), readable = key(far, READABLE);
    struct ibv_mr *region = ibv_reg_mr(domain, far, SIZE, WRITABLE);
    uint32_t stale = region->rkey;
    ibv_dereg_mr(region);
    assert(status(IBV_WR_RDMA_WRITE, local, writable, SIZE - 8) == IBV_WC_SUCCESS);
    assert(status(IBV_WR_RDMA_READ, local, readable, 0) == IBV_WC_SUCCESS);
    assert(status(IBV_WR_RDMA_WRITE, local, stale, 0) == IBV_WC_REM_ACCESS_ERR);
    assert(status(IBV_WR_RDMA_WRITE, local, writable, SIZE - 7) == IBV_WC_REM_ACCESS_ERR);
    assert(status(IBV_WR_RDMA_WRITE, local, writable, -1) == IBV_WC_REM_ACCESS_ERR);
    assert(status(IBV_WR_RDMA_WRITE, local, readable, 0) == IBV_WC_REM_ACCESS_ERR);
    assert(status(IBV_WR_RDMA_READ, local, writable, 0) == IBV_WC_REM_ACCESS_ERR);
    assert(status(IBV_WR_RDMA_WRITE, writable, writable, 0) == IBV_WC_LOC_PROT_ERR);
    assert(status(IBV_WR_RDMA_READ, key(near, 0), readable, 0) == IBV_WC_LOC_PROT_ERR);
}

static void check_registering(void) {
    uint64_t began = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    key(near, LOCAL);
    assert(clock_ns(CLOCK_THREAD_CPUTIME_ID) - began >= 16000 + 10000); /* even on a huge page */
}

/* How many round trips 32 short reads take, by the card's own clock. */
static int trips(int in_flight) {
    Qp *qp = qp_of(connected(in_flight));
    Time start = later(cables->wires[0].first_free, cables->wires[1].first_free) << 20, ends = 0;
    for (int index = 0; index < 32; index++)
        ends = due_time(cables, qp, start, &(struct ibv_send_wr){.opcode = IBV_WR_RDMA_READ}, 8);
    return (ends - start) / (2000 * LATENCY_NS);
}

static void check_reads_in_flight(void) {
    assert(trips(16) == 2 && trips(4) == 8 && trips(1) == 32);
}

/* Two pieces of one array, each behind a header, and then a tail. */
static void check_skipping(int header) {
    const int piece = 80000, frame = header + piece, length = 2 * frame + 5000;
    memset(near, 'h', SIZE);
    memset(far, 0, SIZE);
    for (uint64_t index = 0; index < 2 * piece / 8; index++) {
        uint64_t word = (0xE9C3A5ull << 40) + index;
        memcpy(near + 8 * index + (8 * index < piece ? 1 : 2) * header, &word, 8);
    }
    post(connected(1), IBV_WR_RDMA_WRITE, key(near, 0), key(far, WRITABLE), 0, length);
    assert(next_status() == IBV_WC_SUCCESS);
    for (int at = 0; at < length; at++)
        assert(far[at] == (at < 2 * frame && at % frame >= header && !moves_all ? 0 : near[at]));
}

int main(void) {
    for (int moves_all_bytes = 0; moves_all_bytes < 2; moves_all_bytes++) {
        card_start(1, 400, LATENCY_NS, moves_all_bytes);
        struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
        domain = ibv_alloc_pd(context);
        cq = ibv_create_cq(context, 64, NULL, ibv_create_comp_channel(context), 0);
        check_keys();
        check_registering();
        check_skipping(13);
        check_skipping(24);
        check_reads_in_flight();
    }
}
