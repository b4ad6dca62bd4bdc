/* `client.version`, which each thread and task has its own of. */
#ifndef SR_PYTHON_VERSION_H
#define SR_PYTHON_VERSION_H

#include "../binding.h"

bool versions_init(void);
struct versions *versions_new(void);
struct versions *versions_keep(struct versions *versions);
void versions_drop(struct versions *versions);
int versions_set(struct versions *versions, int64_t version);
PyObject *versions_get(struct versions *versions);

#endif
