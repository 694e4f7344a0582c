// Loaded with LD_PRELOAD, this shifts STEPPED_CLOCK by the seconds in the file $CLOCK_OFFSET_FILE.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int (*read_clock)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
    int result = read_clock(clock, time);
    FILE *file = clock == STEPPED_CLOCK ? fopen(getenv("CLOCK_OFFSET_FILE"), "r") : NULL;
    if (file) {
        long offset;
        if (fscanf(file, "%ld", &offset) == 1) {
            time->tv_sec += offset;
        }
        fclose(file);
    }
    return result;
}
