/* csrc/queue/put.c and get.c, with one putter and two getters, or with two putters and one getter.
 * One of the two may be stopped for good, or killed, between any two steps. Each chunk holds two
 * frames, and freed memory reads as zeros.
 *
 * Claims: a getter that wins has the very item that was committed with that ticket; none finds the
 * queue damaged; the size stays within MAXSIZE; and when nothing more can happen, no putter but the
 * stopped one is waiting, and all that was committed has been taken.
 *
 * Every word that orders anything is sequentially consistent in the C, or a release with its
 * acquire, so there are no store buffers here. queue_model.py defines the switches. */
#if TWO_GETTERS
#define GETTERS 2
#define PUTTERS 1
#define MAXSIZE 9
#define VICTIM 2 /* a process number */
#else
#define GETTERS 1
#define PUTTERS 2
#define MAXSIZE (BOUNDED -> 1 : 9)
#define VICTIM 1
#endif

#define ITEMS(lane) (lane == 0 -> 3 : 2)
#define CHUNKS 3 /* of a lane */
#define SLOTS 2
#define slot(chunk, position) ((chunk) * SLOTS + (position) % SLOTS)

mtype = { IDLE, BUSY, SEALED };

byte tail, tail_lane, head, last[2], first[2];
byte next[2 * CHUNKS], final[2 * CHUNKS], write[2 * CHUNKS], read[2 * CHUNKS];
mtype state[2 * CHUNKS] = IDLE;
byte ticket_in[2 * CHUNKS * SLOTS], data[2 * CHUNKS * SLOTS];

byte committed[6]; /* each ticket's item */
bool stopped, finished[2];

inline free_data(which) {
    ticket_in[slot(which, 0)] = 0; ticket_in[slot(which, 1)] = 0;
    data[slot(which, 0)] = 0; data[slot(which, 1)] = 0
}

proctype putter(byte lane) provided (_pid != VICTIM || !stopped) {
    byte chunk = lane * CHUNKS, sent, written, seen, seen_lane;
    bool roomy;
    do
    :: sent == ITEMS(lane) -> break
    :: sent < ITEMS(lane) && tail - head < MAXSIZE ->
        roomy = written - read[chunk] < SLOTS; /* [reuse] */
        atomic { /* [claim] */
            roomy = roomy && (state[chunk] == IDLE || !CLAIM_CAN_FAIL);
            if :: roomy -> state[chunk] = BUSY :: else fi
        }
        if
        :: roomy -> roomy = false
        :: else ->
            if :: chunk % CHUNKS == CHUNKS - 1 -> break :: else fi; /* the model has no more */
            atomic { state[chunk + 1] = BUSY; final[chunk] = (tail_lane == lane -> tail : last[lane]) }
            atomic { next[chunk] = chunk + 1; chunk++; written = 0 } /* [link] */
        fi;
        data[slot(chunk, written)] = 10 * lane + sent + 1;
        atomic { seen = tail; seen_lane = tail_lane }
        do
        :: RECHECKS_FULL && seen >= head + MAXSIZE -> break
        :: else ->
            atomic { /* [displace] */
                if
                :: RECORDS_LAST && seen_lane != lane && last[seen_lane] < seen -> last[seen_lane] = seen
                :: else
                fi
            }
            ticket_in[slot(chunk, written)] = seen + 1;
            atomic { /* [commit] */
                if
                :: tail == seen ->
                    tail++; tail_lane = lane; sent++; written++;
                    committed[tail] = 10 * lane + sent;
                    assert(tail - head <= MAXSIZE);
                    break
                :: else -> seen = tail; seen_lane = tail_lane
                fi
            }
        od;
        atomic { write[chunk] = written; state[chunk] = IDLE; seen = 0; seen_lane = 0 }
    od;
    finished[lane] = true
}

proctype getter(byte self) provided (_pid != VICTIM || !stopped) {
    byte h, known[2], lane, chunk, following, position, ticket, copy;
    bool spent;
again:
    atomic {
        h = 0; known[0] = 0; known[1] = 0; lane = 0; chunk = 0;
        following = 0; position = 0; ticket = 0; copy = 0; spent = false
    }
end:
    atomic { tail > head; h = head }
    known[tail_lane] = tail; /* [tail] */
look:
    atomic { if :: known[lane] <= h -> known[lane] = last[lane] :: else fi } /* [last] */
    if :: known[lane] <= h -> goto elsewhere :: else fi;
frame:
    chunk = first[lane]; /* [follow] */
    following = next[chunk];
    spent = following && final[chunk] <= h;
    position = read[chunk];
    ticket = ticket_in[slot(chunk, position)];
    if :: RECHECKS_READ && read[chunk] != position -> goto again :: else fi;
    if :: first[lane] > chunk -> goto again :: else fi;
    if :: RECHECKS_HEAD && head != h -> goto again :: else fi;
    if
    :: spent ->
        atomic { free_data(chunk) }
        atomic { if :: first[lane] == chunk -> first[lane] = following :: else fi }
        atomic { free_data(chunk); next[chunk] = 0; final[chunk] = 0; read[chunk] = 0 }
        goto again
    :: !spent && ticket <= h ->
        atomic {
            assert(ticket > 0);
            if :: read[chunk] == position -> read[chunk]++ :: else fi
        }
        goto frame
    :: !spent && ticket == h + 1 ->
        copy = data[slot(chunk, position)];
        atomic { /* [take] */
            if
            :: head == h -> head++; assert(head <= tail && copy == committed[head]); copy = 0
            :: else -> goto seal
            fi
        }
        atomic { if :: read[chunk] == position -> read[chunk]++ :: else fi } /* [pass] */
seal:
        atomic { /* [seal], unless the chunk is warm */
            if
            :: state[chunk] == IDLE && write[chunk] == read[chunk] -> state[chunk] = SEALED
            :: true -> goto again
            fi
        }
        atomic { free_data(chunk) }
        goto again
    :: else
    fi;
elsewhere:
    atomic {
        if
        :: lane + 1 < PUTTERS -> lane++; goto look
        :: else -> assert(head != h); goto again
        fi
    }
}

init {
    atomic {
        first[1] = CHUNKS;
        run putter(0); run getter(0);
        if :: TWO_GETTERS -> run getter(1) :: else -> run putter(1) fi
    }
    if :: stopped = true :: timeout fi;
    timeout;
    assert(head == tail && finished[PUTTERS - 1] && (stopped || finished[0]));
    do :: stopped = true od /* so that the victim need not be at an end */
}
