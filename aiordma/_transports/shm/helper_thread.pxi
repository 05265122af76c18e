# Part of copier.pyx: the thread that shares a large copy, since one core cannot keep memory busy.
#
# A process has at most one. It runs no Python and takes no signals. It starts when there is a copy
# to share, and ends after a tenth of a second without one. The caller never waits for it to start:
# whatever it has not begun, the caller does itself.

cdef extern from *:
    """
    #include <errno.h>
    #include <limits.h>
    #include <linux/futex.h>
    #include <pthread.h>
    #include <sched.h>
    #include <signal.h>
    #include <sys/syscall.h>
    #include <time.h>
    #include <unistd.h>

    enum { ABSENT, ASLEEP, IDLE, ASKED, WORKING, AWAITED };

    typedef void (*shared_work)(void *job, int is_helper);

    static struct {
        int phase;  /* the futex word, for both threads */
        int is_booked;  /* by one of the threads that run a loop */
        int stays_awake;
        shared_work work;
        void *job;
    } helper;

    static int change_phase(int from, int to) {
        return __atomic_compare_exchange_n(
            &helper.phase, &from, to, 0, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE);
    }

    static long phase_futex(long operation, long value, const struct timespec *timeout) {
        return syscall(SYS_futex, &helper.phase, operation, value, timeout, 0L, 0L);
    }

    /* Waking a thread takes about as long as what is waited for here, so first try not to sleep. */
    static void linger_in(int phase) {
        struct timespec start, now;
        clock_gettime(CLOCK_MONOTONIC, &start);
        while (__atomic_load_n(&helper.phase, __ATOMIC_ACQUIRE) == phase) {
            sched_yield();
            clock_gettime(CLOCK_MONOTONIC, &now);
            if ((now.tv_sec - start.tv_sec) * 1000000000LL + now.tv_nsec - start.tv_nsec > 100000)
                break;
        }
    }

    static void *run_helper(void *unused) {
        const struct timespec patience = {0, 100000000};
        for (;;) {
            if (change_phase(ASKED, WORKING)) {
                int stays_awake = helper.stays_awake;
                helper.work(helper.job, 1);
                if (__atomic_exchange_n(&helper.phase, IDLE, __ATOMIC_ACQ_REL) == AWAITED)
                    phase_futex(FUTEX_WAKE_PRIVATE, INT_MAX, NULL);
                if (stays_awake)
                    linger_in(IDLE);
            } else if (change_phase(IDLE, ASLEEP)) {
                int is_late = phase_futex(FUTEX_WAIT_PRIVATE, ASLEEP, &patience) < 0
                    && errno == ETIMEDOUT;
                if (change_phase(ASLEEP, is_late ? ABSENT : IDLE) && is_late)
                    return NULL;
            }
        }
    }

    static int start_helper(void) {
        pthread_t thread;
        sigset_t all, before;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        int failure = pthread_create(&thread, NULL, run_helper, NULL);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
        if (!failure)
            pthread_detach(thread);
        return !failure;
    }

    /* Whether this thread may use the helper. If so, it must call one of the next two. */
    static int book_helper(void) {
        cpu_set_t cpus;
        if (sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) < 2)
            return 0;
        return !__atomic_exchange_n(&helper.is_booked, 1, __ATOMIC_ACQUIRE);
    }

    static void release_helper(void) { __atomic_store_n(&helper.is_booked, 0, __ATOMIC_RELEASE); }

    /* Call `work` here and perhaps in the helper, and return when neither is in it. */
    static void work_with_helper(shared_work work, void *job, int more_follows) {
        helper.work = work, helper.job = job, helper.stays_awake = more_follows;
        int before = __atomic_exchange_n(&helper.phase, ASKED, __ATOMIC_ACQ_REL);
        if (before == ASLEEP)
            phase_futex(FUTEX_WAKE_PRIVATE, INT_MAX, NULL);
        else if (before == ABSENT && !start_helper())
            change_phase(ASKED, ABSENT);
        work(job, 0);
        if (!change_phase(ASKED, IDLE)) {
            linger_in(WORKING);
            if (change_phase(WORKING, AWAITED))
                while (__atomic_load_n(&helper.phase, __ATOMIC_ACQUIRE) == AWAITED)
                    phase_futex(FUTEX_WAIT_PRIVATE, AWAITED, NULL);
        }
        release_helper();
    }

    static void forget_helper(void) { helper.phase = ABSENT, helper.is_booked = 0; }
    """
    ctypedef void (*shared_work)(void *job, int is_helper) noexcept nogil
    bint book_helper() nogil
    void release_helper() nogil
    void work_with_helper(shared_work work, void *job, bint more_follows) nogil
    void forget_helper()
