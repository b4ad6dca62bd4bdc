#ifndef __linux__
#error "shm_ring needs Linux: it is built on futexes and open file description locks"
#endif
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include "os.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define SECOND (1000 * SR_MS)

static struct timespec to_timespec(int64_t time)
{
    return (struct timespec){.tv_sec = time / SECOND, .tv_nsec = time % SECOND};
}

static int64_t read_clock(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * SECOND + now.tv_nsec;
}

int64_t sr_os_now(void) { return read_clock(CLOCK_MONOTONIC); }

int64_t sr_os_now_roughly(void) { return read_clock(CLOCK_MONOTONIC_COARSE); }

void sr_os_nap(int64_t duration)
{
    struct timespec span = to_timespec(duration);
    nanosleep(&span, NULL);
}

void sr_os_yield(void) { sched_yield(); }

/* Neither call is FUTEX_PRIVATE: the word is shared between processes. Every way for the wait to
 * return (woken, EAGAIN, EINTR, ETIMEDOUT) means the same to the caller, which looks again. */
void sr_os_futex_wait(_Atomic uint32_t *word, uint32_t seen, uint32_t bits, int64_t until)
{
    struct timespec absolute = to_timespec(until);
    syscall(SYS_futex, word, FUTEX_WAIT_BITSET, seen, &absolute, NULL, bits);
}

void sr_os_futex_wake(_Atomic uint32_t *word, uint32_t bits)
{
    syscall(SYS_futex, word, FUTEX_WAKE_BITSET, INT32_MAX, NULL, NULL, bits);
}

bool sr_os_futex_wake_one(_Atomic uint32_t *word)
{
    return syscall(SYS_futex, word, FUTEX_WAKE, 1, NULL, NULL, 0) > 0;
}

unsigned sr_os_forks = 1;

/* Held while a lock's file is open or its page can still be inherited. */
static pthread_mutex_t fork_guard = PTHREAD_MUTEX_INITIALIZER;

static void hold_off_forks(void) { pthread_mutex_lock(&fork_guard); }

static void allow_forks(void) { pthread_mutex_unlock(&fork_guard); }

static void start_child(void)
{
    sr_os_forks++;
    allow_forks();
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(hold_off_forks, allow_forks, start_child);
}

uint32_t sr_os_pid(void) { return (uint32_t)getpid(); }

uint64_t sr_os_random(void)
{
    uint64_t value;
    if (getrandom(&value, sizeof value, GRND_NONBLOCK) != sizeof value)
        value = (uint64_t)sr_os_now() ^ (uint64_t)sr_os_pid() << 40;
    return value;
}

int sr_os_open(const char *path, bool create, int *fd)
{
    *fd = shm_open(path, O_RDWR | (create ? O_CREAT | O_EXCL : 0), 0600);
    return *fd < 0 ? errno : 0;
}

int sr_os_open_nameless(const char *label, int *fd)
{
    *fd = memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0)
        return errno;
    fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_SEAL);
    return 0;
}

static int open_in_proc(const char *owner, int fd)
{
    char path[48];
    snprintf(path, sizeof path, "/proc/%s/fd/%d", owner, fd);
    return open(path, O_RDWR | O_CLOEXEC);
}

int sr_os_reopen(int fd, int *other)
{
    /* dup() would share fd's locks. /proc opens the file anew, even after it was unlinked. */
    *other = open_in_proc("self", fd);
    if (*other < 0) /* "self" has no descriptors once the main thread has exited */
        *other = open_in_proc("thread-self", fd);
    return *other < 0 ? errno : 0;
}

void sr_os_close(int fd) { close(fd); }

int sr_os_facts(int fd, struct sr_file_facts *facts)
{
    struct stat status;
    if (fstat(fd, &status))
        return errno;
    facts->regular = S_ISREG(status.st_mode);
    facts->size = (uint64_t)status.st_size;
    facts->age_seconds = time(NULL) - status.st_mtime;
    return 0;
}

int sr_os_resize(int fd, uint64_t size) { return ftruncate(fd, (off_t)size) ? errno : 0; }

int sr_os_allocate(int fd, uint64_t offset, uint64_t size)
{
    /* In pieces, because tmpfs undoes a whole call that a signal interrupts. */
    const uint64_t piece = 4 << 20;
    struct statvfs volume;
    if (!fstatvfs(fd, &volume) && volume.f_blocks && size > volume.f_blocks * volume.f_frsize)
        return ENOSPC;
    while (size) {
        uint64_t step = size < piece ? size : piece;
        int error = posix_fallocate(fd, (off_t)offset, (off_t)step);
        if (error == EINTR)
            continue;
        if (error)
            return error;
        offset += step;
        size -= step;
    }
    return 0;
}

int sr_os_deallocate(int fd, uint64_t offset, uint64_t size)
{
    int mode = FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE;
    return fallocate(fd, mode, (off_t)offset, (off_t)size) ? errno : 0;
}

uint64_t sr_os_free_bytes(int fd)
{
    struct statvfs volume;
    return fstatvfs(fd, &volume) ? 0 : (uint64_t)volume.f_bavail * volume.f_frsize;
}

bool sr_os_is_written(int fd, uint64_t offset, uint64_t size)
{
    struct sr_file_facts facts;
    if (sr_os_facts(fd, &facts) || offset > facts.size || size > facts.size - offset)
        return false;
    off_t hole = lseek(fd, (off_t)offset, SEEK_HOLE);
    return hole < 0 || (uint64_t)hole >= offset + size;
}

int sr_os_read(int fd, void *into, size_t size, uint64_t offset)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = pread(fd, (char *)into + done, size - done, (off_t)(offset + done));
        if (got > 0)
            done += (size_t)got;
        else if (got == 0 || errno != EINTR)
            return got ? errno : ENODATA;
    }
    return 0;
}

int sr_os_write(int fd, const void *from, size_t size, uint64_t offset)
{
    return pwrite(fd, from, size, (off_t)offset) < 0 ? errno : 0;
}

bool sr_os_names(const char *path, int fd)
{
    struct stat named, held;
    int other = shm_open(path, O_RDONLY | O_NONBLOCK, 0);
    if (other < 0) /* Out of descriptors, say. A file has one name, so a link is that. */
        return errno != ENOENT && !fstat(fd, &held) && held.st_nlink;
    bool same = !fstat(other, &named) && !fstat(fd, &held) && named.st_ino == held.st_ino &&
                named.st_dev == held.st_dev;
    close(other);
    return same;
}

int sr_os_unlink(const char *path) { return shm_unlink(path) ? errno : 0; }

int sr_os_rename(const char *from, const char *to)
{
    int folder = open("/dev/shm", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder < 0)
        return errno;
    int error = renameat(folder, from + 1, folder, to + 1) ? errno : 0;
    close(folder);
    return error;
}

int sr_os_reserve_addresses(size_t size, char **base)
{
    void *got = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (got == MAP_FAILED)
        return errno;
    *base = got;
    return 0;
}

int sr_os_map(char *at, size_t size, int fd, uint64_t offset)
{
    void *got = mmap(at, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, (off_t)offset);
    return got == MAP_FAILED ? errno : 0;
}

int sr_os_map_file(int fd, uint64_t offset, size_t size, char **base)
{
    *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, (off_t)offset);
    return *base == MAP_FAILED ? errno : 0;
}

void sr_os_populate(char *base, size_t size)
{
    enum { POPULATE_WRITE = 23 }; /* of Linux 5.14; without it, each page faults at its first use */
    madvise(base, size, POPULATE_WRITE);
}

void sr_os_unmap(char *base, size_t size) { munmap(base, size); }

uint32_t sr_os_page_size(void) { return (uint32_t)sysconf(_SC_PAGESIZE); }

static struct flock one_byte(uint64_t byte, short type)
{
    return (struct flock){.l_type = type, .l_whence = SEEK_SET, .l_start = (off_t)byte, .l_len = 1};
}

int sr_os_lock_fd(int fd, uint64_t byte, bool exclusive)
{
    struct flock range = one_byte(byte, exclusive ? F_WRLCK : F_RDLCK);
    if (!fcntl(fd, F_OFD_SETLK, &range))
        return 0;
    return errno == EACCES ? EAGAIN : errno;
}

bool sr_os_is_locked(int fd, uint64_t byte)
{
    /* A probe that fails proves no death. */
    struct flock range = one_byte(byte, F_WRLCK);
    return fcntl(fd, F_OFD_GETLK, &range) || range.l_type != F_UNLCK;
}

/* Makes a mapping the only holder of `own`'s open file description, and so of its lock. */
static int pin_to_page(int own, struct sr_lock *lock)
{
    void *page = mmap(NULL, 1, PROT_NONE, MAP_SHARED, own, 0);
    if (page == MAP_FAILED)
        return errno;
    if (madvise(page, 1, MADV_DONTFORK)) {
        int error = errno;
        munmap(page, 1);
        return error;
    }
    *lock = (struct sr_lock){.page = page, .forks = sr_os_forks};
    return 0;
}

static int take_lock(int fd, uint64_t byte, bool exclusive, struct sr_lock *lock)
{
    hold_off_forks();
    int own, error = sr_os_reopen(fd, &own);
    if (!error)
        error = sr_os_lock_fd(own, byte, exclusive);
    if (!error)
        error = pin_to_page(own, lock);
    if (own >= 0)
        close(own);
    allow_forks();
    return error;
}

int sr_os_lock(int fd, uint64_t byte, struct sr_lock *lock)
{
    return take_lock(fd, byte, true, lock);
}

int sr_os_lock_shared(int fd, uint64_t byte, struct sr_lock *lock)
{
    return take_lock(fd, byte, false, lock);
}

void sr_os_unlock(struct sr_lock *lock)
{
    /* A forked child never had the page, and may have something else at its address. */
    if (sr_os_holds(lock))
        munmap(lock->page, 1);
    lock->page = NULL;
}
