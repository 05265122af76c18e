/* The layout of the libibverbs structs that aiordma uses, so that building needs no RDMA headers.
 *
 * Each `struct abi_X` is libibverbs' `struct ibv_X`, with the same names for its fields. Fields that
 * aiordma never touches are left as `unused` space. A struct marked "head" is only ever reached
 * through a pointer from the library, so just its first fields are here.
 * tests/transports/test_binding.py compares every offset and size with the real header.
 */
#ifndef AIORDMA_ABI_H
#define AIORDMA_ABI_H

#include <stddef.h>
#include <stdint.h>

struct abi_sge {
    uint64_t addr;
    uint32_t length;
    uint32_t lkey;
};

struct abi_send_wr {
    uint64_t wr_id;
    struct abi_send_wr *next;
    struct abi_sge *sg_list;
    int num_sge;
    int opcode;
    unsigned send_flags;
    uint32_t imm_data; /* in network order */
    uint64_t remote_addr; /* as wr.rdma.remote_addr */
    uint32_t rkey; /* as wr.rdma.rkey */
    char unused[76];
};

struct abi_recv_wr {
    uint64_t wr_id;
    struct abi_recv_wr *next;
    struct abi_sge *sg_list;
    int num_sge;
};

struct abi_wc {
    uint64_t wr_id;
    int status;
    char unused1[12];
    uint32_t imm_data; /* in network order */
    char unused2[20];
};

struct abi_cq { /* head */
    struct abi_context *context;
    struct abi_comp_channel *channel;
};

struct abi_qp { /* head */
    struct abi_context *context;
    void *unused1[5];
    uint32_t unused2;
    uint32_t qp_num;
};

/* Posting, polling and arming are not exported: the library's header calls them through this. */
struct abi_context_ops {
    void *unused1[11];
    int (*poll_cq)(struct abi_cq *, int, struct abi_wc *);
    int (*req_notify_cq)(struct abi_cq *, int);
    void *unused2[12];
    int (*post_send)(struct abi_qp *, struct abi_send_wr *, struct abi_send_wr **);
    int (*post_recv)(struct abi_qp *, struct abi_recv_wr *, struct abi_recv_wr **);
    void *unused3[5];
};

struct abi_context { /* head */
    void *device;
    struct abi_context_ops ops;
    int cmd_fd;
    int async_fd;
    int num_comp_vectors;
};

struct abi_comp_channel { /* head */
    struct abi_context *context;
    int fd;
};

struct abi_mr { /* head */
    void *unused1[4];
    uint32_t unused2;
    uint32_t lkey;
    uint32_t rkey;
};

struct abi_async_event {
    void *unused;
    int event_type;
};

struct abi_device_attr {
    char unused1[80];
    uint64_t max_mr_size;
    char unused2[24];
    int max_qp_wr;
    char unused3[16];
    int max_cqe;
    char unused4[8];
    int max_qp_rd_atom;
    char unused5[8];
    int max_qp_init_rd_atom;
    char unused6[72];
};

struct abi_port_attr { /* grows with the library, so it has room to spare */
    char unused1[8];
    int active_mtu;
    char unused2[8];
    uint32_t max_msg_sz;
    char unused3[104];
};

struct abi_qp_cap {
    uint32_t max_send_wr;
    uint32_t max_recv_wr;
    uint32_t max_send_sge;
    uint32_t max_recv_sge;
    uint32_t max_inline_data;
};

struct abi_qp_init_attr {
    void *qp_context;
    struct abi_cq *send_cq;
    struct abi_cq *recv_cq;
    void *srq;
    struct abi_qp_cap cap;
    int qp_type;
    int sq_sig_all;
};

struct abi_global_route {
    uint64_t dgid[2];
    uint32_t flow_label;
    uint8_t sgid_index;
    uint8_t hop_limit;
    uint8_t traffic_class;
};

struct abi_ah_attr {
    struct abi_global_route grh;
    uint16_t dlid;
    uint8_t sl;
    char unused[2];
    uint8_t is_global;
    uint8_t port_num;
};

struct abi_qp_attr {
    int qp_state;
    int cur_qp_state;
    int path_mtu;
    char unused1[8];
    uint32_t rq_psn;
    uint32_t sq_psn;
    uint32_t dest_qp_num;
    unsigned qp_access_flags;
    struct abi_qp_cap cap;
    struct abi_ah_attr ah_attr;
    struct abi_ah_attr alt_ah_attr;
    uint16_t pkey_index;
    char unused2[4];
    uint8_t max_rd_atomic;
    uint8_t max_dest_rd_atomic;
    uint8_t min_rnr_timer;
    uint8_t port_num;
    uint8_t timeout;
    uint8_t retry_cnt;
    uint8_t rnr_retry;
    char unused3[11];
};

#endif
