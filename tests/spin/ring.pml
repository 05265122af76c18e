/* The wake-up protocol of aiordma/_transports/shm/ring.pyx, for one direction.
 *
 * A store waits in its CPU's buffer, and lands at any later time and in any order with the other
 * word's; only a fence waits for it. A lost wake-up shows as a deadlock. -DOMIT=n leaves out the
 * n-th fence, and the test checks that each of the four is needed.
 */
#define SIZE 4
#define TOTAL 7
#define NONE 255

byte written, read, reader_asleep, writer_asleep;
byte new_written = NONE, new_read = NONE, new_reader_asleep = NONE, new_writer_asleep = NONE;
bool reader_wakeup_fd, writer_wakeup_fd;

#define LAND(word, buffered) :: d_step { buffered != NONE -> word = buffered; buffered = NONE }
#define WRITER_FENCE(n) (OMIT == n || (new_written == NONE && new_writer_asleep == NONE))
#define READER_FENCE(n) (OMIT == n || (new_read == NONE && new_reader_asleep == NONE))

active proctype memory() {
end:
    do
    LAND(written, new_written)
    LAND(read, new_read)
    LAND(reader_asleep, new_reader_asleep)
    LAND(writer_asleep, new_writer_asleep)
    od
}

inline wake(asleep, wakeup_fd) {
    if
    :: asleep ->
        d_step { was_asleep = asleep; asleep = 0 }
        if :: was_asleep -> wakeup_fd = true :: else fi
    :: else
    fi
}

/* try_send, and the outbox that calls it again after a wake-up. */
active proctype writer() {
    byte own, size, step;
    bool was_asleep;
    do
    :: own >= TOTAL -> break
    :: else ->
        select (size : 1 .. SIZE - 1);
        size = (own + size > TOTAL -> 1 : size);
        do
        :: own - read + size <= SIZE -> break
        :: else ->
            new_writer_asleep = 1;
            WRITER_FENCE(1);
            if
            :: own - read + size <= SIZE -> break
            :: else -> atomic { writer_wakeup_fd -> writer_wakeup_fd = false }
            fi
        od;
        do  /* a long frame is published in steps */
        :: size == 0 -> break
        :: else ->
            select (step : 1 .. size);
            own = own + step;
            size = size - step;
            new_written = own;
            WRITER_FENCE(2);
            wake(reader_asleep, reader_wakeup_fd)
        od
    od
}

/* woken, or else `poll`, which must not be relied on. */
active proctype reader() {
    byte own, waiting, size, polls = 2;
    bool was_asleep;
    goto fall_asleep;
    do
    :: own == TOTAL -> break
    :: own < TOTAL ->
        if
        :: polls > 0 -> polls--
        :: reader_wakeup_fd ->
            if
            :: written == own ->
                reader_wakeup_fd = false;
fall_asleep:    new_reader_asleep = 1;
                READER_FENCE(3);
                if :: written != own -> reader_wakeup_fd = true :: else fi
            :: else
            fi
        fi;
        do
        :: waiting = written - own;
            if
            :: waiting == 0 -> break
            :: waiting > 0 ->
                select (size : 1 .. waiting);
                own = own + size;
                new_read = own;
                READER_FENCE(4);
                if
                :: waiting - size <= SIZE / 2 -> wake(writer_asleep, writer_wakeup_fd)
                :: else
                fi;
                if :: break :: skip fi  /* other tasks run */
            fi
        od
    od
}
