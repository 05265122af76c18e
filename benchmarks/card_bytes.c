/* Which bytes the simulated card moves, and how.
 *
 * A real card moves payload without the CPU, so a timed run must not copy it. But headers must
 * arrive, and may be anywhere in a write. The benchmarks therefore fill their payload with numbered
 * words (`mark` in payloads.py). Where two such words are as far apart as their numbers, all
 * between is payload, so a binary search finds where it ends without reading it. The rest moves.
 *
 * Even that search would cost more than posting a page does. So a read is taken for payload unseen.
 * So is a write of whole pages on a queue pair that carries no messages, which is one with no
 * receives posted. A card that `moves_all` skips nothing.
 */

#define _GNU_SOURCE
#include "card.h"

#include <string.h>
#include <sys/uio.h>

enum { WORD = 8, NUMBER_BYTES = 5, LEAST_SKIPPED = 256 };
static const char MARK[WORD - NUMBER_BYTES] = "\xa5\xc3\xe9"; /* follows the number in each word */

typedef struct { uint64_t destination, length; } Parcel; /* in an inbox, before its bytes */

static uint64_t word_at(const char *address) {
    uint64_t word;
    memcpy(&word, address, WORD);
    return word;
}

/* How many bytes of consecutive words begin at `start`. */
static size_t run_length(const char *start, const char *end) {
    uint64_t first = word_at(start), inside = 0, outside = (end - start) / WORD;
    if (outside > 4 && word_at(start + (outside - 1) * WORD) == first + outside - 1)
        return outside * WORD;
    while (outside - inside > 1) {
        uint64_t middle = (inside + outside) / 2;
        *(word_at(start + middle * WORD) == first + middle ? &inside : &outside) = middle;
    }
    return outside * WORD;
}

/* Where the next payload begins, or else `end`. Its length goes into `length`. */
static const char *find_payload(const char *from, const char *end, size_t *length) {
    while (!moves_all && end - from >= LEAST_SKIPPED) {
        const char *first = from + NUMBER_BYTES;
        const char *mark = memmem(first, end - first, MARK, sizeof(MARK));
        if (!mark)
            break;
        from = mark - NUMBER_BYTES;
        if ((*length = run_length(from, end)) >= LEAST_SKIPPED)
            return from;
        from += *length > WORD ? *length : 1;
    }
    *length = 0;
    return end;
}

static void copy(Qp *qp, Qp *peer, const char *local, uint64_t remote, size_t length, bool reads) {
    struct iovec here = {(char *)local, length}, there = {(char *)remote, length};
    if (peer->process == qp->process) {
        memmove(reads ? here.iov_base : there.iov_base, reads ? there.iov_base : local, length);
        return;
    }
    ssize_t moved = reads ? process_vm_readv(peer->process, &here, 1, &there, 1, 0)
                          : process_vm_writev(peer->process, &here, 1, &there, 1, 0);
    REQUIRE(moved == (ssize_t)length, "cannot reach registered memory in the other process");
}

/* An inbox saves a frame that system call. It is emptied when completions are polled. */
static bool post_parcel(Qp *peer, const char *local, uint64_t remote, size_t length) {
    if (peer->inbox_written + sizeof(Parcel) + length > INBOX_BYTES)
        return false;
    memcpy(peer->inbox + peer->inbox_written, &(Parcel){remote, length}, sizeof(Parcel));
    memcpy(peer->inbox + peer->inbox_written + sizeof(Parcel), local, length);
    peer->inbox_written += sizeof(Parcel) + length;
    return true;
}

void empty_inbox(Qp *qp) {
    Parcel parcel;
    for (size_t at = 0; at < qp->inbox_written; at += sizeof(parcel) + parcel.length) {
        memcpy(&parcel, qp->inbox + at, sizeof(parcel));
        memcpy((char *)parcel.destination, qp->inbox + at + sizeof(parcel), parcel.length);
    }
    qp->inbox_written = 0;
}

void move_bytes(Qp *qp, Qp *peer, const struct ibv_send_wr *wr, uint64_t length) {
    bool reads = wr->opcode == IBV_WR_RDMA_READ;
    bool by_inbox = wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM && peer->process != qp->process;
    bool is_payload = reads || (!peer->receives_posted && length % 4096 == 0);
    if (is_payload && !moves_all)
        return;
    uint64_t remote = wr->wr.rdma.remote_addr;
    for (const struct ibv_sge *part = wr->sg_list; part < wr->sg_list + wr->num_sge; part++) {
        const char *local = (char *)part->addr, *end = local + part->length;
        while (local < end) {
            size_t skipped = 0;
            size_t size = find_payload(local, end, &skipped) - local;
            if (size && !(by_inbox && post_parcel(peer, local, remote, size)))
                copy(qp, peer, local, remote, size, reads);
            local += size + skipped;
            remote += size + skipped;
        }
    }
}
