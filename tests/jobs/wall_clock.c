/* Preloaded into one process, this moves its wall clock and leaves its monotonic clock alone. */
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

long wall_clock_offset;

int clock_gettime(clockid_t clock, struct timespec *now) {
    int failed = syscall(SYS_clock_gettime, clock, now);
    if (!failed && clock == CLOCK_REALTIME)
        now->tv_sec += wall_clock_offset;
    return failed;
}
