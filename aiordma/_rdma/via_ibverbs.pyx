"""aiordma's own binding, named "ibverbs". It loads the system's libibverbs when it is imported.

It implements the interface in `binding.py`, and releases the GIL in every call that can block.
Nothing is freed by the garbage collector, since the card needs things destroyed in order, and a
forked child must destroy none of its parent's.
"""

import errno as codes
import os

cimport cython
from libc.errno cimport EAGAIN, errno
from libc.stdint cimport uint32_t, uint64_t, uintptr_t
from libc.string cimport memcpy, memset
from posix.dlfcn cimport RTLD_NOW, dlerror, dlopen, dlsym

from aiordma._rdma.abi cimport *

from aiordma._rdma import binding

NAME = "ibverbs"

cdef struct Library:
    void **(*get_device_list)(int *) noexcept nogil
    void (*free_device_list)(void **) noexcept nogil
    const char *(*get_device_name)(void *) noexcept nogil
    abi_context *(*open_device)(void *) noexcept nogil
    int (*close_device)(void *) noexcept nogil
    int (*query_device)(abi_context *, abi_device_attr *) noexcept nogil
    int (*query_port)(abi_context *, unsigned char, abi_port_attr *) noexcept nogil
    int (*get_async_event)(abi_context *, abi_async_event *) noexcept nogil
    void (*ack_async_event)(abi_async_event *) noexcept nogil
    void *(*alloc_pd)(abi_context *) noexcept nogil
    int (*dealloc_pd)(void *) noexcept nogil
    abi_mr *(*reg_mr)(void *, void *, size_t, int) noexcept nogil
    abi_mr *(*reg_mr_iova2)(void *, void *, size_t, uint64_t, unsigned) noexcept nogil
    abi_mr *(*reg_dmabuf_mr)(void *, uint64_t, size_t, uint64_t, int, int) noexcept nogil
    int (*dereg_mr)(void *) noexcept nogil
    abi_comp_channel *(*create_comp_channel)(abi_context *) noexcept nogil
    int (*destroy_comp_channel)(void *) noexcept nogil
    abi_cq *(*create_cq)(abi_context *, int, void *, abi_comp_channel *, int) noexcept nogil
    int (*resize_cq)(abi_cq *, int) noexcept nogil
    int (*destroy_cq)(void *) noexcept nogil
    int (*get_cq_event)(abi_comp_channel *, abi_cq **, void **) noexcept nogil
    void (*ack_cq_events)(abi_cq *, unsigned) noexcept nogil
    abi_qp *(*create_qp)(void *, abi_qp_init_attr *) noexcept nogil
    int (*modify_qp)(abi_qp *, abi_qp_attr *, int) noexcept nogil
    int (*query_qp)(abi_qp *, abi_qp_attr *, int, abi_qp_init_attr *) noexcept nogil
    int (*destroy_qp)(void *) noexcept nogil

cdef Library ibv
cdef void *shared_object = dlopen("libibverbs.so.1", RTLD_NOW)
if shared_object == NULL:
    raise OSError(os.fsdecode(<bytes>dlerror()))


cdef int find(void *function, str name, bint needed=True) except -1:
    """Of a name with two symbol versions, `dlsym` gives the current one."""
    cdef bytes symbol = f"ibv_{name}".encode()
    (<void **>function)[0] = dlsym(shared_object, symbol)
    if needed and (<void **>function)[0] == NULL:
        raise OSError(f"libibverbs has no ibv_{name}")
    return 0


find(&ibv.get_device_list, "get_device_list")
find(&ibv.free_device_list, "free_device_list")
find(&ibv.get_device_name, "get_device_name")
find(&ibv.open_device, "open_device")
find(&ibv.close_device, "close_device")
find(&ibv.query_device, "query_device")
find(&ibv.query_port, "query_port")
find(&ibv.get_async_event, "get_async_event")
find(&ibv.ack_async_event, "ack_async_event")
find(&ibv.alloc_pd, "alloc_pd")
find(&ibv.dealloc_pd, "dealloc_pd")
find(&ibv.reg_mr, "reg_mr")
find(&ibv.reg_mr_iova2, "reg_mr_iova2", needed=False)  # from rdma-core 28
find(&ibv.reg_dmabuf_mr, "reg_dmabuf_mr", needed=False)  # from rdma-core 34
find(&ibv.dereg_mr, "dereg_mr")
find(&ibv.create_comp_channel, "create_comp_channel")
find(&ibv.destroy_comp_channel, "destroy_comp_channel")
find(&ibv.create_cq, "create_cq")
find(&ibv.resize_cq, "resize_cq")
find(&ibv.destroy_cq, "destroy_cq")
find(&ibv.get_cq_event, "get_cq_event")
find(&ibv.ack_cq_events, "ack_cq_events")
find(&ibv.create_qp, "create_qp")
find(&ibv.modify_qp, "modify_qp")
find(&ibv.query_qp, "query_qp")
find(&ibv.destroy_qp, "destroy_qp")


cdef int check(int result) except -1 nogil:
    """A call fails by returning its error number or, in some drivers, -1 with `errno` set."""
    cdef int code
    if result:
        code = (errno or 5) if result == -1 else result if result > 0 else -result
        with gil:
            raise OSError(code, os.strerror(code))
    return 0


cdef void *made(void *resource) except NULL nogil:
    check(-(resource == NULL))
    return resource


cdef int destroy(int (*function)(void *) noexcept nogil, void *field) except -1:
    """Destroy what the pointer at `field` points to, once, and clear the pointer."""
    cdef void *resource = (<void **>field)[0]
    (<void **>field)[0] = NULL
    if resource != NULL:
        with nogil:
            check(function(resource))
    return 0


cdef int require_open(void *resource) except -1:
    return check(codes.EBADF if resource == NULL else 0)


@cython.final
@cython.internal
cdef class Region:
    cdef abi_mr *mr
    cdef readonly uint32_t lkey, rkey

    def close(self):
        destroy(ibv.dereg_mr, &self.mr)


cdef Region region_of(abi_mr *mr):
    cdef Region region = Region()
    region.mr, region.lkey, region.rkey = mr, mr.lkey, mr.rkey
    return region


def register_dmabuf(uintptr_t domain, int fd, uint64_t address, size_t length, int access):
    """`Context.register_dmabuf`, on the `ibv_pd` at that address, whichever binding made it."""
    cdef abi_mr *mr
    if ibv.reg_dmabuf_mr == NULL:
        raise OSError(codes.ENOSYS, "dma-buf needs rdma-core 34")
    with nogil:
        mr = <abi_mr *>made(ibv.reg_dmabuf_mr(<void *>domain, 0, length, address, fd, access))
    return region_of(mr)


def clear_event(uintptr_t handle):
    """`CQ.clear`, for the `ibv_cq` at that address, whichever binding made it.

    It is one compiled step, as an event that was got and not acknowledged would make destroying the
    queue wait for ever. The channel does not block.
    """
    cdef abi_cq *cq = <abi_cq *>handle
    cdef void *unused
    if ibv.get_cq_event(cq.channel, &cq, &unused) == 0:
        ibv.ack_cq_events(cq, 1)
    elif errno != EAGAIN:
        check(-1)


@cython.final
@cython.internal
cdef class CQ:
    cdef abi_comp_channel *channel
    cdef abi_cq *cq
    cdef readonly int fd

    def __init__(self, Context context, int depth, int vector):
        cdef abi_context *device = context.device
        try:
            with nogil:
                self.channel = <abi_comp_channel *>made(ibv.create_comp_channel(device))
                self.cq = <abi_cq *>made(ibv.create_cq(device, depth, NULL, self.channel, vector))
            self.fd = self.channel.fd
            os.set_blocking(self.fd, False)
        except BaseException:
            self.close()
            raise

    @property
    def handle(self):
        return <uintptr_t>self.cq

    def clear(self):
        require_open(self.cq)
        clear_event(<uintptr_t>self.cq)

    def resize(self, int depth):
        require_open(self.cq)
        with nogil:
            check(ibv.resize_cq(self.cq, depth))

    def close(self):
        destroy(ibv.destroy_cq, &self.cq)
        destroy(ibv.destroy_comp_channel, &self.channel)


@cython.final
@cython.internal
cdef class QP:
    cdef abi_qp *qp
    cdef readonly uint32_t number, max_inline

    def __init__(self, Context context, CQ queue, uint32_t sends, uint32_t recvs, uint32_t inline):
        cdef abi_qp_init_attr settings
        require_open(queue.cq)
        memset(&settings, 0, sizeof(settings))
        settings.send_cq = settings.recv_cq = queue.cq
        settings.cap = abi_qp_cap(sends, recvs, 1, 1, inline)
        settings.qp_type = binding.RELIABLE_CONNECTED
        with nogil:
            self.qp = <abi_qp *>made(ibv.create_qp(context.domain, &settings))
        self.number, self.max_inline = self.qp.qp_num, inline

    @property
    def handle(self):
        return <uintptr_t>self.qp

    def connect(self, route, psn, peer):
        cdef abi_qp_attr attributes
        cdef bytes gid = bytes(route.peer_gid).ljust(16, b"\0")
        memset(&attributes, 0, sizeof(attributes))
        address, header = route.address_fields(), route.global_fields()
        attributes.ah_attr.port_num = address["port_num"]
        attributes.ah_attr.dlid = address["dlid"]
        attributes.ah_attr.sl = address["sl"]
        attributes.ah_attr.is_global = address["is_global"]
        attributes.ah_attr.grh.sgid_index = header["sgid_index"]
        attributes.ah_attr.grh.hop_limit = header["hop_limit"]
        attributes.ah_attr.grh.traffic_class = header["traffic_class"]
        memcpy(attributes.ah_attr.grh.dgid, <const char *>gid, 16)
        for mask, fields in binding.transitions(route, psn, peer):
            fill(&attributes, fields)
            self.modify(&attributes, mask)

    cdef int modify(self, abi_qp_attr *attributes, int mask) except -1:
        require_open(self.qp)
        with nogil:
            return check(ibv.modify_qp(self.qp, attributes, mask))

    def query(self, int mask):
        """The attributes that the card reports, as a dict."""
        cdef abi_qp_attr attributes
        cdef abi_qp_init_attr unused
        require_open(self.qp)
        memset(&attributes, 0, sizeof(attributes))
        with nogil:
            check(ibv.query_qp(self.qp, &attributes, mask, &unused))
        return attributes

    def failed(self):
        return self.query(binding.STATE_MASK)["qp_state"] == binding.ERROR

    def fail(self):
        cdef abi_qp_attr attributes
        memset(&attributes, 0, sizeof(attributes))
        attributes.qp_state = binding.ERROR
        self.modify(&attributes, binding.STATE_MASK)

    def close(self):
        destroy(ibv.destroy_qp, &self.qp)


cdef int fill(abi_qp_attr *attributes, dict fields) except -1:
    attributes.qp_state = fields["qp_state"]
    attributes.pkey_index = fields.get("pkey_index", 0)
    attributes.port_num = fields.get("port_num", 0)
    attributes.qp_access_flags = fields.get("qp_access_flags", 0)
    attributes.path_mtu = fields.get("path_mtu", 0)
    attributes.dest_qp_num = fields.get("dest_qp_num", 0)
    attributes.rq_psn = fields.get("rq_psn", 0)
    attributes.max_dest_rd_atomic = fields.get("max_dest_rd_atomic", 0)
    attributes.min_rnr_timer = fields.get("min_rnr_timer", 0)
    attributes.sq_psn = fields.get("sq_psn", 0)
    attributes.timeout = fields.get("timeout", 0)
    attributes.retry_cnt = fields.get("retry_cnt", 0)
    attributes.rnr_retry = fields.get("rnr_retry", 0)
    attributes.max_rd_atomic = fields.get("max_rd_atomic", 0)
    return 0


cdef abi_context *open_by_name(bytes name) except NULL:
    cdef int count = 0, index
    cdef void **devices
    with nogil:
        devices = <void **>made(ibv.get_device_list(&count))
    try:
        for index in range(count):
            if <bytes>ibv.get_device_name(devices[index]) == name:
                with nogil:
                    return <abi_context *>made(ibv.open_device(devices[index]))
    finally:
        ibv.free_device_list(devices)
    raise OSError(codes.ENODEV, "libibverbs does not list it")


@cython.final
@cython.internal
cdef class Context:
    cdef abi_context *device
    cdef void *domain
    cdef readonly int command_fd, event_fd, vectors
    cdef readonly object limits
    cdef dict __dict__

    def __init__(self, str name):
        cdef abi_device_attr found
        self.device = open_by_name(os.fsencode(name))
        try:
            with nogil:
                check(ibv.query_device(self.device, &found))
                self.domain = made(ibv.alloc_pd(self.device))
            reads = min(found.max_qp_rd_atom, found.max_qp_init_rd_atom)
            self.limits = binding.Limits(found.max_mr_size, found.max_cqe, found.max_qp_wr, reads)
            self.command_fd, self.event_fd = self.device.cmd_fd, self.device.async_fd
            self.vectors = self.device.num_comp_vectors
            os.set_blocking(self.event_fd, False)
        except BaseException:
            self.close()
            raise

    def query(self, unsigned char port):
        cdef abi_port_attr found
        require_open(self.device)
        memset(&found, 0, sizeof(found))
        with nogil:
            check(ibv.query_port(self.device, port, &found))
        return binding.PortLimits(128 << found.active_mtu, found.max_msg_sz)

    def take_events(self):
        cdef abi_async_event event
        cdef list events = []
        while self.device != NULL and ibv.get_async_event(self.device, &event) == 0:
            ibv.ack_async_event(&event)
            events.append(event.event_type)
        return events

    def register(self, uintptr_t address, size_t length, int access):
        cdef abi_mr *mr
        cdef int required = access & ~binding.RELAXED_ORDERING
        require_open(self.domain)
        with nogil:
            if access != required and ibv.reg_mr_iova2 != NULL:  # only it takes optional flags
                mr = ibv.reg_mr_iova2(self.domain, <void *>address, length, address, access)
            else:
                mr = ibv.reg_mr(self.domain, <void *>address, length, required)
            made(mr)
        return region_of(mr)

    def register_dmabuf(self, fd, address, length, access):
        require_open(self.domain)
        return register_dmabuf(<uintptr_t>self.domain, fd, address, length, access)

    def create_cq(self, depth, vector=0):
        require_open(self.device)
        return CQ(self, depth, vector)

    def create_qp(self, cq, sends, recvs, inline):
        require_open(self.domain)
        return QP(self, cq, sends, recvs, inline)

    def close(self):
        destroy(ibv.dealloc_pd, &self.domain)
        destroy(ibv.close_device, &self.device)


def open_device(name):
    return Context(name)
