/* The simulated card's regions: what registering costs, and what a key opens. */

#include "card.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#undef ibv_reg_mr /* the header wraps it in a macro */

/* The first two are UCX's default estimate, in src/uct/ib/base/ib_md.c. The third is a guess. */
enum { CALL_NS = 16000, SMALL_PAGE_NS = 250, HUGE_PAGE_NS = 10000 };
/* Deregistering takes this many times less, as measured for Mooncake's pull request 855. */
enum { DEREGISTERING_RATIO = 4 };
enum { SMALL_PAGE = 4 << 10, HUGE_PAGE = 2 << 20 };

/* PAGEMAP_SCAN of Linux 6.7, which older headers lack. */
typedef struct { uint64_t start, end, categories; } PageRun;
typedef struct {
    uint64_t size, flags, start, end, walk_end, runs, max_runs, max_pages;
    uint64_t inverted, required, any_of, returned;
} PageScan;
enum { PRESENT = 1 << 3, IS_HUGE = 1 << 6, POPULATE_READ = 22, POPULATE_WRITE = 23 };

typedef struct { struct ibv_mr verbs; uint64_t cost_ns; } RegionHandle;

/* How many pages of `page` bytes in the range have all of `categories`. None on an older kernel. */
static uint64_t count_pages(uintptr_t start, uintptr_t end, uint64_t categories, uint64_t page) {
    PageRun runs[64];
    PageScan scan = {
        .size = sizeof(scan), .start = start, .end = end, .runs = (uintptr_t)runs, .max_runs = 64,
        .required = categories, .returned = categories,
    };
    int pagemap = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    uint64_t count = 0;
    for (int found = 0; found >= 0 && scan.start < end; scan.start = scan.walk_end) {
        found = ioctl(pagemap, _IOWR('f', 16, PageScan), &scan);
        for (PageRun *run = runs; run < runs + found; run++)
            count += (run->end + page - 1) / page - run->start / page;
    }
    close(pagemap);
    return count;
}

/* The time to register a range, or 0 if it cannot be. Like the kernel, it first faults in the pages
 * that are missing, which takes its real time on top: `began` then moves past that. */
static uint64_t registering_ns(uintptr_t address, size_t length, bool writable, uint64_t *began) {
    uintptr_t start = address & -SMALL_PAGE;
    uintptr_t end = (address + length + SMALL_PAGE - 1) & -SMALL_PAGE;
    uint64_t pages = (end - start) / SMALL_PAGE;
    if (count_pages(start, end, PRESENT, SMALL_PAGE) < pages) {
        if (madvise((void *)start, end - start, writable ? POPULATE_WRITE : POPULATE_READ) < 0)
            return 0;
        *began = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    }
    uint64_t huge = count_pages(start, end, IS_HUGE, HUGE_PAGE);
    uint64_t small = huge ? pages - count_pages(start, end, IS_HUGE, SMALL_PAGE) : pages;
    return CALL_NS + small * SMALL_PAGE_NS + huge * HUGE_PAGE_NS;
}

static void spin_until(uint64_t cpu_ns) {
    while (!is_idle() && clock_ns(CLOCK_THREAD_CPUTIME_ID) < cpu_ns)
        continue;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    struct ibv_pd *domain = zeroed(sizeof(*domain));
    Cable *cable = lock(context);
    *domain = (struct ibv_pd){context, ++cable->domains_made};
    unlock(cable);
    return domain;
}

int ibv_dealloc_pd(struct ibv_pd *domain) {
    free(domain);
    return 0;
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *domain, void *address, size_t length, int access) {
    bool writable = access & IBV_ACCESS_LOCAL_WRITE;
    if (access & IBV_ACCESS_REMOTE_WRITE && !writable)
        return errno = EINVAL, NULL;
    uint64_t began = clock_ns(CLOCK_THREAD_CPUTIME_ID), cost_ns = 0;
    if (!is_idle() && !(cost_ns = registering_ns((uintptr_t)address, length, writable, &began)))
        return errno = EFAULT, NULL;
    Cable *cable = lock(domain->context);
    uint32_t key;
    for (int tried = 0; !(key = ++cable->last_key) || cable->regions[key % MAX_REGIONS].key;)
        REQUIRE(++tried < MAX_REGIONS, "too many regions");
    cable->regions[key % MAX_REGIONS] =
        (Region){(uintptr_t)address, length, key, domain->handle, access};
    unlock(cable);
    RegionHandle *handle = zeroed(sizeof(*handle));
    handle->verbs = (struct ibv_mr){domain->context, domain, address, length, 0, key, key};
    handle->cost_ns = cost_ns;
    spin_until(began + cost_ns);
    return &handle->verbs;
}

struct ibv_mr *ibv_reg_mr_iova2(
    struct ibv_pd *domain, void *address, size_t length, uint64_t iova, unsigned access
) {
    REQUIRE(iova == (uintptr_t)address, "a region is addressed only by its virtual address");
    return ibv_reg_mr(domain, address, length, access);
}

int ibv_dereg_mr(struct ibv_mr *region) {
    uint64_t began = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    Cable *cable = lock(region->context);
    cable->regions[region->lkey % MAX_REGIONS].key = 0;
    unlock(cable);
    spin_until(began + ((RegionHandle *)region)->cost_ns / DEREGISTERING_RATIO);
    free(region);
    return 0;
}

bool key_opens(Cable *cable, Qp *qp, uint32_t key, uint64_t start, uint64_t length, int access) {
    Region *region = &cable->regions[key % MAX_REGIONS];
    uint64_t offset = start - region->start;
    return !length
        || (key && region->key == key && region->domain == qp->domain
            && (region->access & access) == access
            && offset <= region->length && length <= region->length - offset);
}
