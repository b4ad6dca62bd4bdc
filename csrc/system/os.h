/* Every system call of the core. A function that returns int returns 0 or an errno. */
#ifndef SR_OS_H
#define SR_OS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SR_US INT64_C(1000)
#define SR_MS INT64_C(1000000)
#define SR_NEVER INT64_MAX

/* Time, in monotonic nanoseconds. */
int64_t sr_os_now(void);
int64_t sr_os_now_roughly(void); /* a few milliseconds behind, and several times quicker */
void sr_os_nap(int64_t duration);
void sr_os_yield(void);

/* Sleeps while *word is `seen`, until a wake that shares a bit with `bits`, a signal or `until`. */
void sr_os_futex_wait(_Atomic uint32_t *word, uint32_t seen, uint32_t bits, int64_t until);
void sr_os_futex_wake(_Atomic uint32_t *word, uint32_t bits);
bool sr_os_futex_wake_one(_Atomic uint32_t *word); /* whether there was one */

/* Changes in the child of each fork, so that a copy of an object can tell that it is one. */
extern unsigned sr_os_forks;
uint32_t sr_os_pid(void);
uint64_t sr_os_random(void);

/* Files in /dev/shm; `path` is as for shm_open. */
struct sr_file_facts {
    bool regular;
    uint64_t size;
    int64_t age_seconds;
};
int sr_os_open(const char *path, bool create, int *fd);
int sr_os_open_nameless(const char *label, int *fd); /* outside /dev/shm; it can never shrink */
int sr_os_reopen(int fd, int *other);                /* with locks of its own */
void sr_os_close(int fd);
int sr_os_facts(int fd, struct sr_file_facts *facts);
int sr_os_resize(int fd, uint64_t size);
int sr_os_allocate(int fd, uint64_t offset, uint64_t size);
int sr_os_deallocate(int fd, uint64_t offset, uint64_t size); /* gVisor cannot */
uint64_t sr_os_free_bytes(int fd);
bool sr_os_is_written(int fd, uint64_t offset, uint64_t size); /* as far as the system tells */
int sr_os_read(int fd, void *into, size_t size, uint64_t offset);
int sr_os_write(int fd, const void *from, size_t size, uint64_t offset); /* within one page */
bool sr_os_names(const char *path, int fd); /* whether `path` leads to this very file */
int sr_os_unlink(const char *path);
int sr_os_rename(const char *from, const char *to);

/* Mappings. Reserve the addresses, then place parts of the file in them. */
int sr_os_reserve_addresses(size_t size, char **base);
int sr_os_map(char *at, size_t size, int fd, uint64_t offset);
int sr_os_map_file(int fd, uint64_t offset, size_t size, char **base); /* at any address */
void sr_os_populate(char *base, size_t size); /* a hint, which saves a fault for each page */
void sr_os_unmap(char *base, size_t size);
uint32_t sr_os_page_size(void);

/* One-byte locks on an open file description. EAGAIN means that somebody else holds the byte. */
int sr_os_lock_fd(int fd, uint64_t byte, bool exclusive); /* lasts as long as fd and its mappings */
bool sr_os_is_locked(int fd, uint64_t byte);              /* by any other than fd itself */

/* An exclusive lock that only this process holds: it costs no descriptor, no child inherits it, and
 * the kernel drops it at death. */
struct sr_lock {
    void *page;
    unsigned forks;
};
int sr_os_lock(int fd, uint64_t byte, struct sr_lock *lock);
int sr_os_lock_shared(int fd, uint64_t byte, struct sr_lock *lock); /* others may hold it too */
void sr_os_unlock(struct sr_lock *lock);

static inline bool sr_os_holds(const struct sr_lock *lock)
{
    return lock->page && lock->forks == sr_os_forks;
}

/* Tells the processor that this is a spin loop. */
static inline void sr_os_relax(void)
{
#if defined(__x86_64__)
    __asm__ volatile("pause");
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static inline void sr_os_prefetch_to_write(const char *address)
{
#if defined(__x86_64__) /* where the builtin asks only to read, without -mprfchw */
    __asm__("prefetchw %0" : : "m"(*address));
#else
    __builtin_prefetch(address, 1);
#endif
}

#endif
