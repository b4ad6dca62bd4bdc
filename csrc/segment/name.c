#include "name.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "../system/status.h"
#include "layout.h"

/* A sweep leaves a file with no magic alone for this long, in case it is not ours. */
enum { BLANK_SECONDS = 60 };

static int to_path(const char *name, char path[SR_PATH_BYTES])
{
    size_t length =
        strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.-");
    if (length == 0 || length > SR_MAX_NAME || name[length])
        return sr_fail(SHM_RING_MISUSE, "a name is 1 to %d letters, digits, '_', '.' or '-'",
                       SR_MAX_NAME);
    snprintf(path, SR_PATH_BYTES, "/" SR_NAME_PREFIX "%s", name);
    return SHM_RING_OK;
}

static int cannot_open(const char *name, int error)
{
    if (error == ENOENT)
        return sr_fail_segment(error,
                               "no segment is named '%s': its creator has closed it, has not "
                               "made it yet, or sees another /dev/shm",
                               name);
    return sr_fail_segment(error, "cannot open segment '%s': %s", name, strerror(error));
}

/* Whether the file has the magic, or is what a creator that was killed before writing it leaves. */
static bool is_ours(int fd, int64_t blank_seconds)
{
    struct sr_file_facts facts;
    uint64_t magic = 0;
    if (sr_os_facts(fd, &facts) || !facts.regular)
        return false;
    if (facts.size && sr_os_read(fd, &magic, sizeof magic, 0))
        return false;
    return magic == SR_MAGIC || (magic == 0 && facts.age_seconds >= blank_seconds);
}

/* Its holders keep it for a few system calls, so one that takes longer has been stopped. */
static int lock_name(int fd, struct sr_lock *lock)
{
    int64_t give_up = sr_os_now() + SR_DYING_TIME;
    int error;
    while ((error = sr_os_lock(fd, SR_LOCK_NAME, lock)) == EAGAIN && sr_os_now() < give_up)
        sr_os_nap(SR_MS);
    return error;
}

/* For the holder of the creator lock. Out of descriptors, it goes on without the name lock. */
static int unlink_if_named(const char *path, int fd)
{
    struct sr_lock lock = {0};
    if (lock_name(fd, &lock) == EAGAIN)
        return EAGAIN;
    int error = sr_os_names(path, fd) ? sr_os_unlink(path) : 0;
    sr_os_unlock(&lock);
    return error;
}

/* Returns 0 once `path` no longer leads to `fd`, or an errno. */
static int evict(const char *path, int fd)
{
    struct sr_lock creator;
    int error = sr_os_lock(fd, SR_LOCK_CREATOR, &creator);
    if (error)
        return error;
    error = unlink_if_named(path, fd);
    sr_os_unlock(&creator);
    return error;
}

int sr_name_open(const char *name, int *fd)
{
    char path[SR_PATH_BYTES];
    int status = to_path(name, path);
    if (status)
        return status;
    int error = sr_os_open(path, false, fd);
    if (!error && (error = sr_os_lock_fd(*fd, SR_LOCK_HANDLE, false)))
        sr_os_close(*fd);
    /* Only a sweep holds that byte exclusively, and it is removing the file. */
    return error ? cannot_open(name, error == EAGAIN ? ENOENT : error) : SHM_RING_OK;
}

/* Returns 0, EEXIST, EAGAIN if another process evicted the new file before it was locked, or an
 * errno. */
static int create_locked(const char *path, int *fd, struct sr_lock *creator)
{
    int error = sr_os_open(path, true, fd);
    if (error)
        return error;
    error = sr_os_lock_fd(*fd, SR_LOCK_HANDLE, false);
    if (!error)
        error = sr_os_lock(*fd, SR_LOCK_CREATOR, creator);
    if (!error && !sr_os_names(path, *fd)) {
        sr_os_unlock(creator);
        error = EAGAIN;
    }
    if (error && error != EAGAIN && sr_os_names(path, *fd))
        sr_os_unlink(
            path); /* no lock can be had here, so the blank file would only be left behind */
    if (error)
        sr_os_close(*fd);
    return error;
}

/* Returns 0 if the name is worth another try, EAGAIN if its creator lives, EEXIST if it is foreign.
 */
static int take_over(const char *path)
{
    int fd;
    int error = sr_os_open(path, false, &fd);
    if (error)
        return error == ENOENT ? 0 : EEXIST;
    error = is_ours(fd, INT64_MIN) ? evict(path, fd) : EEXIST;
    sr_os_close(fd);
    return error;
}

int sr_name_claim(const char *name, int *fd, struct sr_lock *creator)
{
    char path[SR_PATH_BYTES];
    int status = to_path(name, path);
    if (status)
        return status;
    int64_t give_up = sr_os_now() + SR_DYING_TIME;
    for (;;) {
        int error = create_locked(path, fd, creator);
        if (!error)
            return SHM_RING_OK;
        if (error == EEXIST && !(error = take_over(path)))
            continue;
        if (error == EEXIST)
            return sr_fail_segment(EEXIST,
                                   "the name '%s' is in use: /dev/shm%s is another "
                                   "program's or user's file",
                                   name, path);
        if (error != EAGAIN)
            return sr_fail_segment(error,
                                   "cannot create and lock segment '%s' (this needs /dev/shm "
                                   "and /proc): %s",
                                   name, strerror(error));
        if (sr_os_now() > give_up)
            return sr_fail_segment(EEXIST, "the name '%s' is in use by a running process", name);
        sr_os_nap(10 * SR_MS);
    }
}

/* Returns 0, ENOENT if it is worth another try, EEXIST if the file there is foreign, or an errno.
 * Where there is no file it makes a blank one, so that there is always one to lock. */
static int rename_over(const char *from, const char *to)
{
    struct sr_lock lock = {0};
    int fd, error = sr_os_open(to, true, &fd);
    if (error == EEXIST)
        error = sr_os_open(to, false, &fd);
    if (error)
        return error;
    error = is_ours(fd, INT64_MIN) ? lock_name(fd, &lock) : EEXIST;
    if (!error)
        error = sr_os_names(to, fd) ? sr_os_rename(from, to) : ENOENT;
    sr_os_unlock(&lock);
    sr_os_close(fd);
    return error;
}

int sr_name_replace(const char *from, int fd, const char *to)
{
    char old_path[SR_PATH_BYTES], new_path[SR_PATH_BYTES];
    int error = ENOENT, status = to_path(from, old_path);
    if (status || (status = to_path(to, new_path)))
        return status;
    while (error == ENOENT && sr_os_names(old_path, fd))
        error = rename_over(old_path, new_path);
    if (error == EEXIST || error == EACCES)
        return sr_fail_segment(EEXIST,
                               "the name '%s' is in use: /dev/shm%s is another "
                               "program's or user's file",
                               to, new_path);
    return error ? sr_fail_segment(error, "cannot take the name '%s': %s", to, strerror(error))
                 : SHM_RING_OK;
}

bool sr_name_leads_to(const char *name, int fd)
{
    char path[SR_PATH_BYTES];
    return !to_path(name, path) && sr_os_names(path, fd);
}

void sr_name_release(const char *name, int fd, struct sr_lock *creator)
{
    char path[SR_PATH_BYTES];
    if (sr_os_holds(creator) && !to_path(name, path))
        unlink_if_named(path, fd);
    sr_os_unlock(creator);
}

bool sr_name_unlink_if_orphaned(const char *name, int fd)
{
    char path[SR_PATH_BYTES];
    return to_path(name, path) || evict(path, fd) != EAGAIN;
}

int sr_name_sweep(const char *name, bool remove, bool *abandoned)
{
    char path[SR_PATH_BYTES];
    int fd, status = to_path(name, path);
    if (status)
        return status;
    int error = sr_os_open(path, false, &fd);
    if (error)
        return cannot_open(name, error);
    *abandoned = is_ours(fd, BLANK_SECONDS) && !sr_os_is_locked(fd, SR_LOCK_HANDLE);
    if (*abandoned && remove)
        *abandoned = !sr_os_lock_fd(fd, SR_LOCK_HANDLE, true) && !evict(path, fd);
    sr_os_close(fd);
    return SHM_RING_OK;
}
