/* Who may have a name in /dev/shm.
 *
 * Only the holder of a file's creator lock unlinks it, and only after checking that the name still
 * leads to that file. So takeovers, sweeps and the creator's own close cannot remove a successor.
 * A server may also be renamed over a live one. The file's name lock keeps that from coming between
 * such a check and its unlinking.
 */
#ifndef SR_NAME_H
#define SR_NAME_H

#include "../system/os.h"

#define SR_NAME_PREFIX "shm_ring."
enum { SR_MAX_NAME = 200, SR_PATH_BYTES = sizeof "/" SR_NAME_PREFIX + SR_MAX_NAME };

/* How long to wait for a lock whose holder may be dying: a large process takes a while to go. */
#define SR_DYING_TIME (400 * SR_MS)

/* Opens an existing file and takes the shared lock that keeps sweeps away from it. */
int sr_name_open(const char *name, int *fd);

/* Creates an empty file, in place of a dead creator's if need be, and takes both of its locks. */
int sr_name_claim(const char *name, int *fd, struct sr_lock *creator);

/* Moves the file `from` to the name `to`, in one step, and in place of any segment there. */
int sr_name_replace(const char *from, int fd, const char *to);

bool sr_name_leads_to(const char *name, int fd);

/* Unlinks the file and drops the creator lock, if this process holds that. */
void sr_name_release(const char *name, int fd, struct sr_lock *creator);

/* Unlinks the file if its creator is dead. Returns false while another holds the creator's lock. */
bool sr_name_unlink_if_orphaned(const char *name, int fd);

/* Says whether the file is this library's and nobody has it open. If so, and `remove`, it is gone.
 */
int sr_name_sweep(const char *name, bool remove, bool *abandoned);

#endif
