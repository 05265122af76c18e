/* The simulated card's devices and queues. card.h has the overview. */

#include "card.h"

#include <errno.h>
#include <fcntl.h>
#include <stddef.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#undef ibv_query_port /* the header wraps it in a macro */

/* Devices */

static struct ibv_device devices[MAX_DEVICES] = {
    {.name = "card0"}, {.name = "card1"}, {.name = "card2"}, {.name = "card3"},
    {.name = "card4"}, {.name = "card5"}, {.name = "card6"}, {.name = "card7"},
};

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = zeroed((device_count + 1) * sizeof(*list));
    for (int index = 0; index < device_count; index++)
        list[index] = &devices[index];
    if (count)
        *count = device_count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) { free(list); }

const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

__be64 ibv_get_device_guid(struct ibv_device *device) { return device - devices + 1; }

struct ibv_context *ibv_open_device(struct ibv_device *device) {
    Context *context = zeroed(sizeof(*context));
    context->cable = &cables[device - devices];
    context->verbs.device = device;
    context->verbs.ops = operations;
    context->verbs.cmd_fd = eventfd(0, EFD_CLOEXEC);
    context->verbs.async_fd = eventfd(0, EFD_CLOEXEC);
    context->verbs.num_comp_vectors = 1;
    return &context->verbs;
}

int ibv_close_device(struct ibv_context *context) {
    close(context->cmd_fd);
    close(context->async_fd);
    free(context);
    return 0;
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *found) {
    *found = (struct ibv_device_attr){
        .max_mr_size = UINT64_MAX,
        .max_qp = MAX_QPS,
        .max_qp_wr = MAX_QUEUE_DEPTH,
        .max_sge = 30,
        .max_cq = MAX_CQS,
        .max_cqe = MAX_CQ_DEPTH,
        .max_qp_rd_atom = MAX_READS,
        .max_qp_init_rd_atom = MAX_READS,
        .phys_port_cnt = 1,
    };
    return 0;
}

/* The caller clears the structure, whose size depends on the caller's headers. */
int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *into) {
    struct ibv_port_attr *found = (struct ibv_port_attr *)into;
    found->state = IBV_PORT_ACTIVE;
    found->max_mtu = found->active_mtu = IBV_MTU_4096;
    found->max_msg_sz = 1 << 30;
    found->link_layer = IBV_LINK_LAYER_ETHERNET;
    return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event) {
    errno = EAGAIN;
    return -1;
}

void ibv_ack_async_event(struct ibv_async_event *event) {}

/* Completion queues */

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    Channel *channel = zeroed(sizeof(*channel));
    Cable *cable = lock(context);
    for (channel->cq = cable->cqs; channel->cq->used;)
        REQUIRE(++channel->cq < cable->cqs + MAX_CQS, "too many completion channels");
    channel->cq->used = true;
    unlock(cable);
    channel->verbs.context = context;
    channel->verbs.fd = fcntl(channel->cq->fd, F_DUPFD_CLOEXEC, 0);
    return &channel->verbs;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    REQUIRE(!((Channel *)channel)->handle, "a channel was destroyed before its completion queue");
    Cable *cable = lock(channel->context);
    ((Channel *)channel)->cq->used = false;
    unlock(cable);
    close(channel->fd);
    free(channel);
    return 0;
}

int ibv_resize_cq(struct ibv_cq *handle, int depth) {
    Cable *cable = lock(handle->context);
    Cq *cq = cq_of(handle);
    bool fits = 0 < depth && depth <= MAX_CQ_DEPTH && (uint32_t)depth >= cq->count;
    if (fits)
        cq->depth = handle->cqe = depth;
    unlock(cable);
    return fits ? 0 : EINVAL;
}

struct ibv_cq *ibv_create_cq(
    struct ibv_context *context, int depth, void *tag, struct ibv_comp_channel *channel, int vector
) {
    REQUIRE(channel && !((Channel *)channel)->handle, "a completion queue needs its own channel");
    struct ibv_cq *handle = zeroed(sizeof(*handle));
    *handle = (struct ibv_cq){.context = context, .channel = channel, .cq_context = tag};
    REQUIRE(ibv_resize_cq(handle, depth) == 0, "a completion queue cannot have that depth");
    return ((Channel *)channel)->handle = handle;
}

int ibv_destroy_cq(struct ibv_cq *handle) {
    Cable *cable = lock(handle->context);
    Cq *cq = cq_of(handle);
    for (Qp *qp = cable->qps; qp < cable->qps + MAX_QPS; qp++)
        REQUIRE(
            !qp->number || (qp->send_cq != cq && qp->recv_cq != cq),
            "a completion queue was destroyed before its queue pairs"
        );
    cancel_event(cq);
    unlock(cable);
    ((Channel *)handle->channel)->handle = NULL;
    free(handle);
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *handle, unsigned count) {}

/* Queue pairs */

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *settings) {
    REQUIRE(settings->cap.max_recv_wr <= MAX_QUEUE_DEPTH, "a receive queue cannot be so deep");
    Cable *cable = lock(domain->context);
    Qp *qp = cable->qps;
    while (qp->number)
        REQUIRE(++qp < cable->qps + MAX_QPS, "too many queue pairs");
    memset(qp, 0, offsetof(Qp, receive_ids));
    /* The number tells the cable and the slot, and differs from that of the slot's last user. */
    uint32_t serial = cable->qps_made++ % 0x7FFF + 1;
    qp->number = (serial * MAX_DEVICES + (cable - cables)) * MAX_QPS + (qp - cable->qps);
    qp->process = getpid();
    qp->domain = domain->handle;
    qp->cap = settings->cap;
    qp->signal_all = settings->sq_sig_all;
    qp->send_cq = cq_of(settings->send_cq);
    qp->recv_cq = cq_of(settings->recv_cq);
    unlock(cable);
    QpHandle *handle = zeroed(sizeof(*handle));
    handle->qp = qp;
    handle->verbs = (struct ibv_qp){
        .context = domain->context,
        .qp_context = settings->qp_context,
        .pd = domain,
        .send_cq = settings->send_cq,
        .recv_cq = settings->recv_cq,
        .qp_num = qp->number,
        .qp_type = settings->qp_type,
    };
    return &handle->verbs;
}

int ibv_modify_qp(struct ibv_qp *handle, struct ibv_qp_attr *attributes, int mask) {
    Cable *cable = lock(handle->context);
    Qp *qp = qp_of(handle);
    if (mask & IBV_QP_DEST_QPN) {
        qp->peer = attributes->dest_qp_num;
        REQUIRE(qp->peer / MAX_QPS % MAX_DEVICES == cable - cables, "no cable joins those devices");
        qp->direction = qp->process > cable->qps[qp->peer % MAX_QPS].process;
    }
    if (mask & IBV_QP_ACCESS_FLAGS)
        qp->access = attributes->qp_access_flags;
    if (mask & IBV_QP_MAX_QP_RD_ATOMIC)
        qp->max_reads = attributes->max_rd_atomic;
    if (mask & IBV_QP_MAX_DEST_RD_ATOMIC)
        qp->max_peer_reads = attributes->max_dest_rd_atomic;
    REQUIRE(qp->max_reads <= MAX_READS && qp->max_peer_reads <= MAX_READS, "too many reads");
    if (mask & IBV_QP_STATE)
        qp->state = handle->state = attributes->qp_state;
    if (qp->state == IBV_QPS_ERR)
        fail(cable, qp);
    unlock(cable);
    return 0;
}

int ibv_query_qp(
    struct ibv_qp *handle, struct ibv_qp_attr *found, int mask, struct ibv_qp_init_attr *settings
) {
    Cable *cable = lock(handle->context);
    Qp *qp = qp_of(handle);
    *found = (struct ibv_qp_attr){.qp_state = qp->state, .dest_qp_num = qp->peer, .cap = qp->cap};
    *settings = (struct ibv_qp_init_attr){.cap = qp->cap, .qp_type = handle->qp_type};
    unlock(cable);
    return 0;
}

/* As on mlx5, its unpolled completions go with it. */
int ibv_destroy_qp(struct ibv_qp *handle) {
    Cable *cable = lock(handle->context);
    Qp *qp = qp_of(handle);
    drop_completions(qp->send_cq, qp - cable->qps);
    drop_completions(qp->recv_cq, qp - cable->qps);
    qp->number = 0;
    unlock(cable);
    free(handle);
    return 0;
}

/* The `ibverbs` package looks these up when it is imported, and aiordma never calls them. */

#define UNUSED(name) \
    void unused_##name(void) __asm__("ibv_" #name); \
    void unused_##name(void) { REQUIRE(false, "it has no ibv_" #name); }

UNUSED(create_ah)
UNUSED(destroy_ah)
UNUSED(create_srq)
UNUSED(modify_srq)
UNUSED(query_srq)
UNUSED(destroy_srq)
UNUSED(query_gid)
UNUSED(event_type_str)
UNUSED(wc_status_str)
