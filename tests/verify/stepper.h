/* Kills a process at every instruction of an operation; then stops it at each, and continues it.
 *
 * Each trial has a fresh segment and two fresh processes: the victim, and a referee that traces it
 * and plays all of its peers. The referee's own sleeps have no bound, so a lost wake is a hang. */
#ifndef STEPPER_H
#define STEPPER_H

#include <sys/stat.h>

#include "harness.h"

struct scenario {
    const char *name;
    void (*arrange)(void); /* in the referee, before the victim exists */
    void (*prepare)(void); /* in the victim, at full speed */
    void (*settle)(void);  /* in the referee, or NULL */
    void (*act)(void);     /* in the victim: the instructions under test */
    /* In the referee, with the victim dead or stopped. Returns whether the act had taken effect. */
    bool (*judge)(bool killed);

    enum sr_kind kind;
    uint32_t lanes;
    bool many, asleep, reader, inherited, failed;
};

/* Each list ends with an empty entry. */
extern const struct scenario ring_scenarios[], seat_scenarios[], channel_scenarios[],
    overflow_scenarios[], queue_scenarios[], latest_scenarios[];

extern const struct scenario *scenario;
extern struct sr_segment *segment;

/* Memory that the victim shares with the referee. */
struct notes {
    struct message received;
    bool sleep_for_real; /* otherwise each sleep of the victim times out at once */
};
extern struct notes *notes;

/* Lets a stopped victim complete its act. It stays alive, with its seat. */
void continue_victim(void);
void kill_victim(void);

/* Runs `wait` in a thread of the referee, and returns once that sleeps in the kernel. */
void start_sleeper(int (*wait)(void));
void expire_sleep(void); /* as its bound would */
void join_sleeper(void); /* if there is one; its wait must succeed */

/* Tries for a seat without waiting for a holder that may be dying. Returns NULL if it is held. */
struct sr_endpoint *try_for_seat(int (*take)(const struct sr_segment *, struct sr_endpoint **));

/* Probes the seat, and checks what it then says. */
void check_seat(struct sr_place place, enum sr_seat_state state, uint32_t taken, uint32_t lost);

/* The memory that the segment's file takes. */
blkcnt_t blocks(void);

/* Ids are letters here. `trail` holds those that the referee has received, in order. */
extern char trail[];
void add_to_trail(const struct message *messages, unsigned count);
void drain(struct sr_consumer *c);

static inline struct message letter(char id) { return (struct message){.id = (uint64_t)id}; }

static inline bool trail_is(const char *letters) { return !strcmp(trail, letters); }

#endif
