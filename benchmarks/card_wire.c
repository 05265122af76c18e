/* When the simulated card's requests cross the wire.
 *
 * Each direction is a calendar of slots of about a microsecond. A request takes the first free time
 * from when it may start, so one queue pair fills the gaps that another's waiting reads leave.
 */

#include "card.h"

enum {
    MTU = 4096,
    /* RoCE v2: preamble and gap 20, Ethernet 18, IPv4 20, UDP 8, transport header 12, ICRC 4. */
    PACKET_OVERHEAD = 82,
    REQUEST_OVERHEAD = 16, /* the address, key and length, in a request's first packet */
    SHORT_REQUEST = 512,
    SLOT = 1 << 20,        /* picoseconds */
};

static Slot *slot_at(Wire *wire, uint64_t number) {
    Slot *slot = &wire->slots[number % SLOTS];
    if (slot->lap != number / SLOTS)
        *slot = (Slot){.lap = number / SLOTS};
    return slot;
}

/* Book `length` bytes from `start` on, and return when the last has left. */
static Time book(Wire *wire, Time time, Time start, uint64_t length) {
    uint64_t packets = length ? (length + MTU - 1) / MTU : 1;
    Time duration = (length + packets * PACKET_OVERHEAD + REQUEST_OVERHEAD) * byte_time;
    wire->first_free = later(wire->first_free, time / SLOT);
    uint64_t number = later(wire->first_free, start / SLOT);
    Time ends = 0;
    for (Time left = duration; left; number++) {
        REQUIRE(number < time / SLOT + SLOTS, "over two seconds of work were posted");
        Slot *slot = slot_at(wire, number);
        Time taken = earlier(left, SLOT - slot->used);
        left -= taken;
        ends = number * SLOT + (slot->used += taken);
        wire->first_free += number == wire->first_free && slot->used == SLOT;
    }
    /* A card takes its queue pairs in turn, so a short request waits for just one packet. */
    if (length <= SHORT_REQUEST)
        ends = earlier(ends, start + duration + (MTU + PACKET_OVERHEAD) * byte_time);
    return later(ends, start + duration);
}

Time due_time(Cable *cable, Qp *qp, Time time, const struct ibv_send_wr *wr, uint64_t length) {
    Time start = later(time, wr->send_flags & IBV_SEND_FENCE ? qp->last_due : qp->last_sent);
    if (wr->opcode != IBV_WR_RDMA_READ)
        return (qp->last_sent = book(&cable->wires[qp->direction], time, start, length)) + latency;
    /* A read waits for the one `max_reads` before it, and then travels to the far card. */
    Time *ends = &qp->read_ends[qp->reads_posted++ % qp->max_reads];
    qp->last_sent = later(start, *ends);
    start = later(qp->last_sent + latency, qp->last_answered);
    qp->last_answered = book(&cable->wires[!qp->direction], time, start, length);
    return *ends = qp->last_answered + latency;
}
