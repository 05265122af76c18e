# abi.h, for Cython.

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "abi.h" nogil:
    struct abi_sge:
        uint64_t addr
        uint32_t length, lkey

    struct abi_send_wr:
        uint64_t wr_id, remote_addr
        abi_send_wr *next
        abi_sge *sg_list
        int num_sge, opcode
        unsigned send_flags
        uint32_t imm_data, rkey

    struct abi_recv_wr:
        uint64_t wr_id
        abi_recv_wr *next
        abi_sge *sg_list
        int num_sge

    struct abi_wc:
        uint64_t wr_id
        int status
        uint32_t imm_data

    struct abi_context

    struct abi_comp_channel:
        abi_context *context
        int fd

    struct abi_cq:
        abi_context *context
        abi_comp_channel *channel

    struct abi_qp:
        abi_context *context
        uint32_t qp_num

    struct abi_context_ops:
        int (*poll_cq)(abi_cq *, int, abi_wc *) noexcept
        int (*req_notify_cq)(abi_cq *, int) noexcept
        int (*post_send)(abi_qp *, abi_send_wr *, abi_send_wr **) noexcept
        int (*post_recv)(abi_qp *, abi_recv_wr *, abi_recv_wr **) noexcept

    struct abi_context:
        abi_context_ops ops
        int cmd_fd, async_fd, num_comp_vectors

    struct abi_mr:
        uint32_t lkey, rkey

    struct abi_async_event:
        int event_type

    struct abi_device_attr:
        uint64_t max_mr_size
        int max_qp_wr, max_cqe, max_qp_rd_atom, max_qp_init_rd_atom

    struct abi_port_attr:
        int active_mtu
        uint32_t max_msg_sz

    struct abi_qp_cap:
        uint32_t max_send_wr, max_recv_wr, max_send_sge, max_recv_sge, max_inline_data

    struct abi_qp_init_attr:
        abi_cq *send_cq
        abi_cq *recv_cq
        abi_qp_cap cap
        int qp_type

    struct abi_global_route:
        uint64_t dgid[2]
        uint8_t sgid_index, hop_limit, traffic_class

    struct abi_ah_attr:
        abi_global_route grh
        uint16_t dlid
        uint8_t sl, is_global, port_num

    struct abi_qp_attr:
        int qp_state, path_mtu
        uint32_t rq_psn, sq_psn, dest_qp_num
        unsigned qp_access_flags
        abi_ah_attr ah_attr
        uint16_t pkey_index
        uint8_t max_rd_atomic, max_dest_rd_atomic, min_rnr_timer, port_num
        uint8_t timeout, retry_cnt, rnr_retry
