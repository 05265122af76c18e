/* Two ways to copy that beat memcpy when a large amount is copied in many small calls, as it is so
 * that other tasks get to run. memcpy chooses its method by the size of one call.
 *
 * copy_through_cache is for filling and emptying rings. It has more lines on their way at once: on
 * Intel by asking for both sides' lines early, and elsewhere by copying the two halves side by side.
 * It also avoids `rep movsb`, which on AMD is five times slower if `to` is just ahead within a page.
 *
 * copy_past_cache is for transfers, and for the part of a message that the cache cannot hold. Its
 * non-temporal stores do not first read each destination line just to overwrite it.
 */
#include <stdint.h>
#include <string.h>
#include <time.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define COPY_LINE(store, to, from)                                                                \
    do {                                                                                          \
        __m256i low = _mm256_loadu_si256((const __m256i *)(from));                                \
        __m256i high = _mm256_loadu_si256((const __m256i *)(from) + 1);                           \
        store((__m256i *)(to), low);                                                              \
        store((__m256i *)(to) + 1, high);                                                         \
    } while (0)

/* Older compilers reject the name, and count Cascade Lake as the Skylake whose model it shares. */
#if __GNUC__ >= 9 || __clang_major__ >= 9
#define IS_CASCADE_LAKE __builtin_cpu_is("cascadelake")
#else
#define IS_CASCADE_LAKE 0
#endif

typedef void line_copier(char *to, const char *from, size_t size);

__attribute__((target("avx2,prfchw"))) static void
fetch_lines(char *to, const char *from, size_t size) {
    for (size_t at = 0; at < size; at += 64) {
        __builtin_prefetch(to + at + 2048, 1);
        __builtin_prefetch(from + at + 2048, 0);
        COPY_LINE(_mm256_store_si256, to + at, from + at);
    }
}

__attribute__((target("avx2"))) static void stream_lines(char *to, const char *from, size_t size) {
    /* Four pages at a time, since Intel's prefetcher follows each page separately. On AMD the same
     * pattern is three times slower than a plain sweep. */
    int interleave = __builtin_cpu_is("intel");
    for (; interleave && size >= 4 * 4096; to += 4 * 4096, from += 4 * 4096, size -= 4 * 4096)
        for (size_t line = 0; line < 4096; line += 128)
            for (size_t at = line; at < 4 * 4096; at += 4096) {
                _mm_prefetch(from + at + 256, _MM_HINT_T0);
                _mm_prefetch(from + at + 320, _MM_HINT_T0);
                COPY_LINE(_mm256_stream_si256, to + at, from + at);
                COPY_LINE(_mm256_stream_si256, to + at + 64, from + at + 64);
            }
    for (size_t at = 0; at < size; at += 64)
        COPY_LINE(_mm256_stream_si256, to + at, from + at);
}

__attribute__((target("avx2"))) static void two_streams(char *to, const char *from, size_t size) {
    size_t half = size / 128 * 64;
    for (size_t at = 0; at < half; at += 64) {
        COPY_LINE(_mm256_store_si256, to + at, from + at);
        COPY_LINE(_mm256_store_si256, to + half + at, from + half + at);
    }
    memcpy(to + 2 * half, from + 2 * half, size - 2 * half);
}

static inline void in_whole_lines(line_copier copy, char *to, const char *from, size_t size) {
    size_t head = -(uintptr_t)to % 64, body = (size - head) & ~(size_t)63;
    memcpy(to, from, head);
    copy(to + head, from + head, body);
    memcpy(to + head + body, from + head + body, size - head - body);
}

/* The two may not overlap. */
static inline void copy_through_cache(char *to, const char *from, size_t size) {
    if (size < 2048 || !__builtin_cpu_supports("avx2"))
        memcpy(to, from, size);
    else
        in_whole_lines(__builtin_cpu_is("intel") ? fetch_lines : two_streams, to, from, size);
}

static inline void copy_past_cache(char *to, const char *from, size_t size) {
    uintptr_t distance = to > from ? to - from : from - to;
    /* One core of these Xeons streams more slowly than it fetches. */
    int streams_slowly = __builtin_cpu_is("skylake-avx512") || IS_CASCADE_LAKE;
    if (size < 2048 || distance < size || !__builtin_cpu_supports("avx2"))
        memmove(to, from, size);
    else
        in_whole_lines(streams_slowly ? fetch_lines : stream_lines, to, from, size);
}

/* Non-temporal stores are not ordered with later ones until this. */
#define finish_copying _mm_sfence
#else
#define copy_through_cache memcpy
#define copy_past_cache memmove
#define finish_copying()
#endif

/* Filling a ring that another core reads. Fetching its lines back from that core is quick if the two
 * share a cache. If not, as between AMD's chiplets, storing past the cache is over twice as fast.
 * A scheduler or hypervisor may move either thread, so each way is timed as it is used. */
typedef struct {
    float by_way[2]; /* nanoseconds for a byte, lately: through the cache, and past it */
    unsigned copies;
} copy_costs;

static inline void copy_the_faster_way(copy_costs *costs, char *to, const char *from, size_t size) {
    struct timespec start, end;
    if (size < 16384) {
        copy_through_cache(to, from, size);
        return;
    }
    int way = (costs->by_way[1] < costs->by_way[0]) ^ (++costs->copies % 64 == 0);
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (way) {
        copy_past_cache(to, from, size);
        finish_copying();
    } else {
        copy_through_cache(to, from, size);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    float cost = ((end.tv_sec - start.tv_sec) * 1e9f + (end.tv_nsec - start.tv_nsec)) / size;
    float before = costs->by_way[way] ? costs->by_way[way] : cost;
    /* A copy that met a page fault or was preempted says little. */
    costs->by_way[way] = (before + (cost < 2 * before ? cost : 2 * before)) / 2;
}

/* Start on the first lines of scattered pages, and on their address translations, ahead of time. */
static inline void expect_copy(const char *to, const char *from, size_t size) {
    for (size_t page = 0; page < size && page < 4 * 4096; page += 4096) {
        __builtin_prefetch(to + page, 0, 0);
        for (size_t line = 0; line < 256; line += 64)
            __builtin_prefetch(from + page + line, 0, 2);
    }
}

/* Anything smaller is likely to be read again while it is still in the cache. */
#define LARGER_THAN_CACHE (4 << 20)
