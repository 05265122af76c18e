/* Threads that share a large copy with their caller, since one core cannot keep memory busy.

   They run no Python and take no signals. Each starts when there is work to share, and ends after a
   tenth of a second without any. The caller never waits for one to start: whatever they have not
   begun, it does itself. Each module that includes this has helpers of its own. */

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { MOST_HELPERS = 7 };
enum { ABSENT, ASLEEP, IDLE, ASKED, WORKING, AWAITED };

typedef void (*shared_work)(void *job, int is_helper);

static struct {
    int is_booked;  /* by one of the threads that run a loop */
    int stays_awake;
    shared_work work;
    void *job;
    struct { int phase; char padding[60]; } each[MOST_HELPERS];  /* a futex word for both threads */
} helpers;

static int change_phase(int *phase, int from, int to) {
    return __atomic_compare_exchange_n(phase, &from, to, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
}

static long phase_futex(int *phase, long operation, long value, const struct timespec *timeout) {
    return syscall(SYS_futex, phase, operation, value, timeout, 0L, 0L);
}

/* Waking a thread takes about as long as what is waited for here, so first try not to sleep. */
static void linger_in(int *phase, int value) {
    struct timespec start, now;
    clock_gettime(CLOCK_MONOTONIC, &start);
    while (__atomic_load_n(phase, __ATOMIC_ACQUIRE) == value) {
        sched_yield();
        clock_gettime(CLOCK_MONOTONIC, &now);
        if ((now.tv_sec - start.tv_sec) * 1000000000LL + now.tv_nsec - start.tv_nsec > 100000)
            break;
    }
}

static void *run_helper(void *phase) {
    const struct timespec patience = {0, 100000000};
    for (;;) {
        if (change_phase(phase, ASKED, WORKING)) {
            int stays_awake = helpers.stays_awake;
            helpers.work(helpers.job, 1);
            if (__atomic_exchange_n((int *)phase, IDLE, __ATOMIC_ACQ_REL) == AWAITED)
                phase_futex(phase, FUTEX_WAKE_PRIVATE, INT_MAX, NULL);
            if (stays_awake)
                linger_in(phase, IDLE);
        } else if (change_phase(phase, IDLE, ASLEEP)) {
            int is_late = phase_futex(phase, FUTEX_WAIT_PRIVATE, ASLEEP, &patience) < 0
                && errno == ETIMEDOUT;
            if (change_phase(phase, ASLEEP, is_late ? ABSENT : IDLE) && is_late)
                return NULL;
        }
    }
}

static int start_helper(int *phase) {
    pthread_t thread;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int failure = pthread_create(&thread, NULL, run_helper, phase);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (!failure)
        pthread_detach(thread);
    return !failure;
}

/* How many this thread may use, of those `wanted`. If any, it must call one of the next two. */
static int book_helpers(int wanted) {
    cpu_set_t cpus;
    if (wanted > MOST_HELPERS)
        wanted = MOST_HELPERS;
    if (wanted > 0 && sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) <= wanted)
        wanted = CPU_COUNT(&cpus) - 1;
    return wanted < 1 || __atomic_exchange_n(&helpers.is_booked, 1, __ATOMIC_ACQUIRE) ? 0 : wanted;
}

static void release_helpers(void) { __atomic_store_n(&helpers.is_booked, 0, __ATOMIC_RELEASE); }

/* Call `work` here and perhaps in `count` helpers, and return when none is in it. */
static void work_with_helpers(int count, shared_work work, void *job, int more_follows) {
    helpers.work = work, helpers.job = job, helpers.stays_awake = more_follows;
    for (int index = 0; index < count; index++) {
        int *phase = &helpers.each[index].phase;
        int before = __atomic_exchange_n(phase, ASKED, __ATOMIC_ACQ_REL);
        if (before == ASLEEP)
            phase_futex(phase, FUTEX_WAKE_PRIVATE, INT_MAX, NULL);
        else if (before == ABSENT && !start_helper(phase))
            change_phase(phase, ASKED, ABSENT);
    }
    work(job, 0);
    for (int index = 0; index < count; index++) {
        int *phase = &helpers.each[index].phase;
        if (change_phase(phase, ASKED, IDLE))
            continue;
        linger_in(phase, WORKING);
        if (change_phase(phase, WORKING, AWAITED))
            while (__atomic_load_n(phase, __ATOMIC_ACQUIRE) == AWAITED)
                phase_futex(phase, FUTEX_WAIT_PRIVATE, AWAITED, NULL);
    }
    release_helpers();
}

/* In a forked child, which has none of them. */
static void forget_helpers(void) { memset(&helpers, 0, sizeof helpers); }
