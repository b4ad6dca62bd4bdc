#include "client_seat.h"

PyTypeObject *client_seat_type;

/* Borrowed. A forked child finds its parent's seats here too, and passes over them. */
static ClientSeat *first_listed;

ClientSeat *seat_next_on(const Segment *segment, const ClientSeat *after)
{
    ClientSeat *seat = after ? after->next : first_listed;
    while (seat && (seat->listed_forks != sr_os_forks || seat->endpoint.closed ||
                    seat->home->core->id != segment->core->id))
        seat = seat->next;
    return seat;
}

static uint32_t take_turn(Segment *segment)
{
    struct turns *turns = &segment->turns;
    if (turns->forks != sr_os_forks)
        *turns = (struct turns){.forks = sr_os_forks};
    return turns->taken++ % segment->core->geometry.plan.readers;
}

ClientSeat *seat_choose(ClientSeat *spare, Segment *segment)
{
    const struct sr_geometry *g = &segment->core->geometry;
    uint32_t turn = take_turn(segment);
    for (ClientSeat *seat = NULL; !g->stateful && (seat = seat_next_on(segment, seat));)
        if (seat->turn == turn)
            return seat;
    /* A process's first seat is the lowest that is free, which spreads the processes evenly. */
    bool follows = !g->stateful && segment->turns.has_start;
    spare->batcher = follows ? (int)((segment->turns.start + turn) % g->plan.readers) : -1;
    spare->turn = turn;
    spare->home = (Segment *)Py_NewRef((PyObject *)segment);
    spare->listed_forks = sr_os_forks;
    if ((spare->next = first_listed))
        first_listed->previous = spare;
    return first_listed = spare;
}

void seat_note_taken(ClientSeat *seat)
{
    struct turns *turns = &seat->home->turns;
    uint32_t batchers = seat->home->core->geometry.plan.readers;
    if (!turns->has_start)
        turns->start = (seat->endpoint.core->place.index + batchers - seat->turn) % batchers;
    turns->has_start = true;
}

ClientSeat *seat_sibling(const ClientSeat *seat)
{
    if (seat->home->core->geometry.stateful)
        return NULL;
    ClientSeat *other = seat_next_on(seat->home, NULL);
    while (other && (other == seat || !is_seated(&other->endpoint)))
        other = seat_next_on(seat->home, other);
    return other;
}

void seat_close_if_unused(ClientSeat *seat, bool failed)
{
    bool has_work = is_seated(&seat->endpoint) && seat_core(seat)->backlog.first;
    if (!seat->clients && !has_work && !seat->endpoint.closed)
        endpoint_close(&seat->endpoint, failed);
}

void seat_unlist(ClientSeat *seat)
{
    if (!seat->home)
        return;
    *(seat->previous ? &seat->previous->next : &first_listed) = seat->next;
    if (seat->next)
        seat->next->previous = seat->previous;
    Py_CLEAR(seat->home);
}
