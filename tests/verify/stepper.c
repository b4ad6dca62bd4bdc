/* One run single-steps the whole act and records each address. To reach step k again, a trial runs
 * to a breakpoint at the last address that was new by then, single-steps the rest, and checks each
 * step against the record. That needs a victim that always takes the same path: every referee is a
 * fork of one idle process, and the victim's clock counts its own calls. The false clock also keeps
 * it out of the vDSO, whose retry loop need never end under single-step. */
#include "stepper.h"

#include <elf.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

#if defined(__x86_64__)
#define PC rip
#define BREAKPOINT(word) (((word) & ~0xffL) | 0xcc)
#elif defined(__aarch64__)
#define PC pc
#define BREAKPOINT(word) (((word) & ~0xffffffffL) | 0xd4200000)
#endif

enum { MOST_STEPS = 20000 };
enum pass { RECORD, KILL, STOP };

static struct {
    struct notes notes;
    bool took_effect;
    unsigned steps;
    uintptr_t addresses[MOST_STEPS];
} *shared;

const struct scenario *scenario;
struct sr_segment *segment;
struct notes *notes;
char trail[32];

static pid_t victim;
static bool is_victim;
static int64_t false_time, tick; /* the clock is false while `tick` is not 0 */
static pthread_t sleeper;
static _Atomic pid_t sleeper_id;

int64_t __real_sr_os_now(void);
int64_t __wrap_sr_os_now(void) { return tick ? false_time += tick : __real_sr_os_now(); }
int64_t __wrap_sr_os_now_roughly(void) { return __wrap_sr_os_now(); }

void __real_sr_os_futex_wait(_Atomic uint32_t *word, uint32_t seen, uint32_t bits, int64_t until);
void __wrap_sr_os_futex_wait(_Atomic uint32_t *word, uint32_t seen, uint32_t bits, int64_t until)
{
    if (is_victim)
        until = notes->sleep_for_real ? SR_NEVER : 0;
    else
        sleeper_id = gettid();
    __real_sr_os_futex_wait(word, seen, bits, until);
}

/* Returns the victim's next address, after moving it to `to` unless that is 0. */
static uintptr_t address(uintptr_t to)
{
    struct user_regs_struct registers;
    struct iovec vector = {&registers, sizeof registers};
    CHECK(!ptrace(PTRACE_GETREGSET, victim, NT_PRSTATUS, &vector));
    if (to) {
        registers.PC = to;
        CHECK(!ptrace(PTRACE_SETREGSET, victim, NT_PRSTATUS, &vector));
    }
    return registers.PC;
}

static void await_stop(int signal_number)
{
    int status;
    CHECK(waitpid(victim, &status, 0) == victim);
    CHECK(WIFSTOPPED(status) && WSTOPSIG(status) == signal_number);
}

static uintptr_t step(void)
{
    CHECK(!ptrace(PTRACE_SINGLESTEP, victim, 0, 0));
    await_stop(SIGTRAP);
    return address(0);
}

static void run_to(uintptr_t target)
{
    long word = ptrace(PTRACE_PEEKTEXT, victim, target, 0);
    CHECK(!ptrace(PTRACE_POKETEXT, victim, target, BREAKPOINT(word)));
    CHECK(!ptrace(PTRACE_CONT, victim, 0, 0));
    await_stop(SIGTRAP);
    CHECK(!ptrace(PTRACE_POKETEXT, victim, target, word));
    address(target);
}

__attribute__((noipa)) static void after_act(void) { _exit(1); }

void continue_victim(void) { run_to((uintptr_t)after_act); }

void kill_victim(void)
{
    CHECK(!kill(victim, SIGKILL) && waitpid(victim, NULL, 0) == victim);
    victim = 0;
}

static void start_victim(void)
{
    CHECK((victim = fork()) >= 0);
    if (!victim) {
        is_victim = true;
        false_time = 1000 * SR_MS;
        tick = 25 * SR_US;
        CHECK(!ptrace(PTRACE_TRACEME, 0, 0, 0));
        scenario->prepare();
        raise(SIGSTOP);
        scenario->act();
        after_act();
    }
    await_stop(SIGSTOP);
    CHECK(!ptrace(PTRACE_SETOPTIONS, victim, 0, PTRACE_O_EXITKILL));
}

static void record(void)
{
    run_to(shared->addresses[0] = (uintptr_t)scenario->act);
    for (shared->steps = 1; shared->addresses[shared->steps - 1] != (uintptr_t)after_act;) {
        CHECK(shared->steps < MOST_STEPS);
        shared->addresses[shared->steps++] = step();
    }
}

static bool is_new(unsigned at)
{
    for (unsigned earlier = 0; earlier < at; earlier++)
        if (shared->addresses[earlier] == shared->addresses[at])
            return false;
    return true;
}

static void replay(unsigned target)
{
    unsigned at = target;
    while (!is_new(at))
        at--;
    run_to(shared->addresses[0]);
    run_to(shared->addresses[at]);
    while (at < target)
        CHECK(step() == shared->addresses[++at]);
}

static void referee(enum pass pass, unsigned at)
{
    /* A step costs far less when both processes share a core. */
    cpu_set_t here;
    CPU_ZERO(&here);
    CPU_SET(sched_getcpu(), &here);
    sched_setaffinity(0, sizeof here, &here);
    watchdog();
    scenario->arrange();
    start_victim();
    if (scenario->settle)
        scenario->settle();
    if (pass == RECORD)
        record();
    else
        replay(at);
    if (pass != STOP)
        kill_victim();
    shared->took_effect = scenario->judge(pass != STOP);
    if (victim)
        kill_victim();
}

static bool trial(enum pass pass, unsigned at)
{
    int status;
    *notes = (struct notes){0};
    pid_t child = fork();
    CHECK(child >= 0);
    if (!child) {
        referee(pass, at);
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child);
    if (status) {
        fprintf(stderr, "%s: wrong after a %s at step %u of %u\n", scenario->name,
                pass == STOP ? "stop" : "kill", pass == RECORD ? shared->steps : at, shared->steps);
        exit(1);
    }
    return shared->took_effect;
}

/* Returns at how many steps the act had taken effect. It must do so at one instruction, for good.
 */
static unsigned run_pass(enum pass pass)
{
    unsigned effective = 0;
    for (unsigned at = 0; at < shared->steps; at++) {
        bool took_effect = trial(pass, at);
        CHECK(took_effect || !effective);
        effective += took_effect;
    }
    CHECK(effective > 0 && effective < shared->steps);
    return effective;
}

static void *sleep_in(void *wait)
{
    int status;
    while ((status = ((int (*)(void))wait)()) == SR_AGAIN) {
    }
    CHECK(status == SHM_RING_OK);
    return NULL;
}

static bool is_asleep(pid_t thread)
{
    char path[64], text[128] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    int fd = open(path, O_RDONLY);
    CHECK(read(fd, text, sizeof text - 1) > 0 && !close(fd));
    return strstr(text, ") S ");
}

void start_sleeper(int (*wait)(void))
{
    sleeper_id = 0;
    CHECK(!pthread_create(&sleeper, NULL, sleep_in, (void *)wait));
    while (!sleeper_id || !is_asleep(sleeper_id))
        sr_os_nap(20 * SR_US);
}

static void do_nothing(int number) { (void)number; }

void expire_sleep(void)
{
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = do_nothing}, NULL);
    pthread_kill(sleeper, SIGUSR1);
}

void join_sleeper(void)
{
    if (sleeper_id)
        CHECK(!pthread_join(sleeper, NULL));
    sleeper_id = 0;
}

struct sr_endpoint *try_for_seat(int (*take)(const struct sr_segment *, struct sr_endpoint **))
{
    struct sr_endpoint *endpoint = NULL;
    tick = 2 * SR_DYING_TIME;
    int status = take(segment, &endpoint);
    tick = 0;
    CHECK(status == SHM_RING_OK || status == SHM_RING_NO_SEAT);
    return endpoint;
}

void check_seat(struct sr_place place, enum sr_seat_state state, uint32_t taken, uint32_t lost)
{
    struct sr_seat_view view = sr_seat_probe(segment, place);
    CHECK(view.state == state && view.taken == taken && view.lost == lost);
}

blkcnt_t blocks(void)
{
    struct stat facts;
    CHECK(!fstat(segment->fd, &facts));
    return facts.st_blocks;
}

void add_to_trail(const struct message *messages, unsigned count)
{
    CHECK(strlen(trail) + count < sizeof trail);
    for (unsigned i = 0; i < count; i++)
        trail[strlen(trail)] = (char)messages[i].id;
}

void drain(struct sr_consumer *c)
{
    struct message messages[TABLE_ROWS];
    add_to_trail(messages, get(c, messages, TABLE_ROWS));
}

/* An argument picks the scenarios whose names contain it. */
int main(int argc, char **argv)
{
    const struct scenario *lists[] = {ring_scenarios,     seat_scenarios,  channel_scenarios,
                                      overflow_scenarios, queue_scenarios, latest_scenarios};
    unsigned total = 0, scenarios = 0;
    shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared != MAP_FAILED);
    notes = &shared->notes;
    sr_sleep_bound = HOUR;
    setvbuf(stdout, NULL, _IONBF, 0);
    for (unsigned i = 0; i < COUNT(lists); i++)
        for (scenario = lists[i]; scenario->name; scenario++) {
            if (argc > 1 && !strstr(scenario->name, argv[1]))
                continue;
            trial(RECORD, 0);
            unsigned effective = run_pass(KILL);
            CHECK(run_pass(STOP) == effective);
            printf("ptrace: %-48s %5u kills and stops, %4u of each after it took effect\n",
                   scenario->name, shared->steps, effective);
            total += shared->steps;
            scenarios++;
        }
    CHECK(scenarios);
    printf("ptrace: %u scenarios, %u kills, %u stops\n", scenarios, total, total);
    return 0;
}
