// Runs under qemu, and does what aarch64.py asks. Each answer ends with one word.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

enum { ALLOCATE, READ, FREE, LOAD, CALL };
enum { FENCE = 1 << 20 };  // bytes of address space that fault when touched

typedef uint64_t word;
#define EIGHT(a, i) a[i], a[i + 1], a[i + 2], a[i + 3], a[i + 4], a[i + 5], a[i + 6], a[i + 7]

static FILE *requests, *answers;

static void receive(void *into, word length) {
    if (fread(into, 1, length, requests) != length) _exit(0);
}

static word whole_pages(word length) { return (length + getpagesize() - 1) & -(word)getpagesize(); }

// As on the host, the memory ends where the second fence starts.
static word allocate(word length) {
    const word pages = whole_pages(length);
    char *all = mmap(0, pages + 2 * FENCE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (all == MAP_FAILED || mprotect(all + FENCE, pages, PROT_READ | PROT_WRITE)) {
        while (length--) fgetc(requests);
        return 0;
    }
    char *start = all + FENCE + pages - length;
    receive(start, length);
    return (word)start;
}

static word load(word is_a_pointer, word length) {
    char names[length];
    receive(names, length);
    void *library = dlopen(names, RTLD_NOW);
    word *symbol = library ? dlsym(library, names + strlen(names) + 1) : 0;
    if (!symbol) fprintf(stderr, "%s\n", dlerror());
    return symbol && is_a_pointer ? *symbol : (word)symbol;
}

// Every argument register is filled, and then the stack. A function reads those that it declares.
static word call(void (*function)()) {
    struct { word x[8]; double d[8]; word s[48]; } a;
    struct timespec start, end;
    receive(&a, sizeof a);
    clock_gettime(CLOCK_MONOTONIC, &start);
    function(EIGHT(a.x, 0), EIGHT(a.d, 0), EIGHT(a.s, 0), EIGHT(a.s, 8), EIGHT(a.s, 16),
             EIGHT(a.s, 24), EIGHT(a.s, 32), EIGHT(a.s, 40));
    clock_gettime(CLOCK_MONOTONIC, &end);
    fflush(stdout);
    return (end.tv_sec - start.tv_sec) * 1000000000 + end.tv_nsec - start.tv_nsec;
}

int main(int count, char **arguments) {
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});  // qemu would dump one in the user's folder
    requests = fdopen(atoi(arguments[1]), "r");
    answers = fdopen(atoi(arguments[2]), "w");
    for (word answer = 0;;) {
        __builtin_aarch64_set_fpcr(0);  // the last kernel may have turned subnormals off
        fwrite(&answer, sizeof answer, 1, answers);
        fflush(answers);
        struct { word command, address, length; } r;
        receive(&r, sizeof r);
        const word pages = whole_pages(r.length);
        switch (r.command) {
        case ALLOCATE: answer = allocate(r.length); break;
        case READ: answer = fwrite((void *)r.address, 1, r.length, answers); break;
        case FREE: answer = munmap((char *)r.address + r.length - pages - FENCE, pages + 2 * FENCE); break;
        case LOAD: answer = load(r.address, r.length); break;
        case CALL: answer = call((void (*)())r.address); break;
        }
    }
}
