/* Finds out whether the system has room for more threads, by starting some and ending them again.
 *
 * OpenMP cannot report that it failed to start a thread: under a limit on processes or on address
 * space it ends the process. So it is asked only for threads that could just be started here. */
#ifndef SG_RUNTIME_THREAD_ROOM_H
#define SG_RUNTIME_THREAD_ROOM_H

enum { SG_MOST_THREADS = 256 };

/* How many more threads of OpenMP's kind can exist at once, up to `wanted`, which is below
 * SG_MOST_THREADS. -1 if even the runtime's bookkeeping might not fit. */
int sg_count_startable_threads(int wanted);

/* Held from the count until the threads have started, so that two callers cannot count on the same
 * room. */
void sg_lock_thread_room(void);
void sg_unlock_thread_room(void);

/* The size of the last team that the calling thread started, or else 1. OpenMP keeps those threads
 * waiting, so the same team again needs no room. */
int sg_last_team(void);
void sg_set_last_team(int threads);

#endif
