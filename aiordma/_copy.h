/* Copying past the cache.
 *
 * memcpy switches to non-temporal stores only when one call is larger than the cache. A large
 * transfer is copied in many small calls, so that other tasks get their turn, and each of them
 * would first read every destination line just to overwrite it. That costs about 40%.
 */
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GNUC__)
#include <immintrin.h>

#define STREAM_LINE(to, from)                                                                     \
    do {                                                                                          \
        __m256i low = _mm256_loadu_si256((const __m256i *)(from));                                \
        __m256i high = _mm256_loadu_si256((const __m256i *)(from) + 1);                           \
        _mm256_stream_si256((__m256i *)(to), low);                                                \
        _mm256_stream_si256((__m256i *)(to) + 1, high);                                           \
    } while (0)

__attribute__((target("avx2"))) static void stream_lines(char *to, const char *from, size_t size) {
    /* Four pages at a time, since Intel's prefetcher follows each page separately. On AMD the same
     * pattern is three times slower than a plain sweep. */
    int interleave = __builtin_cpu_is("intel");
    for (; interleave && size >= 4 * 4096; to += 4 * 4096, from += 4 * 4096, size -= 4 * 4096)
        for (size_t line = 0; line < 4096; line += 128)
            for (size_t at = line; at < 4 * 4096; at += 4096) {
                _mm_prefetch(from + at + 256, _MM_HINT_T0);
                _mm_prefetch(from + at + 320, _MM_HINT_T0);
                STREAM_LINE(to + at, from + at);
                STREAM_LINE(to + at + 64, from + at + 64);
            }
    for (size_t at = 0; at < size; at += 64)
        STREAM_LINE(to + at, from + at);
}

static inline void copy_past_cache(char *to, const char *from, size_t size) {
    uintptr_t distance = to > from ? to - from : from - to;
    if (size < 2048 || distance < size || !__builtin_cpu_supports("avx2")) {
        memmove(to, from, size);
        return;
    }
    size_t head = -(uintptr_t)to % 64, body = (size - head) & ~(size_t)63;
    memcpy(to, from, head);
    stream_lines(to + head, from + head, body);
    memcpy(to + head + body, from + head + body, size - head - body);
}

/* Non-temporal stores are not ordered with later ones until this. */
#define finish_copying _mm_sfence
#else
#define copy_past_cache memmove
#define finish_copying()
#endif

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
