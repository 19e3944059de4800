// GPUs of any name and size for a real llama.cpp (the newest), as a ggml backend.
// Their memory is finite and shared between processes; their arithmetic is the CPU's. pretend.py has the use.
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

// An installed engine has no headers, so what is needed of ggml's is declared here (interface version 3).
typedef struct ggml_backend_buffer_type *ggml_backend_buffer_type_t;
typedef struct ggml_backend_buffer *ggml_backend_buffer_t;
typedef struct ggml_backend *ggml_backend_t;
typedef struct ggml_backend_reg *ggml_backend_reg_t;
enum { DEDICATED = 1, INTEGRATED };
typedef struct {
    const char *name, *description;
    size_t left, total;
    int kind;
    const char *bus;
    bool async, host_buffer, from_host_pointer, events, maps_files;
} Props;
ggml_backend_buffer_t ggml_backend_cpu_buffer_from_ptr(void *, size_t);
ggml_backend_t ggml_backend_cpu_init(void);
ggml_backend_reg_t ggml_backend_cpu_reg(void);
void ggml_backend_cpu_set_n_threads(ggml_backend_t, int);
void *ggml_backend_reg_dev_get(ggml_backend_reg_t, size_t);
bool ggml_backend_dev_supports_op(void *, const void *);

// Its private structs each begin with a table of functions; these are the places in it.
enum { TYPE_NAME, TYPE_ALLOC, TYPE_ALIGNMENT = 3, TYPE_CALLS = 8 };
enum { BUFFER_FREE, BUFFER_SET = 4, BUFFER_COPY = 8, BUFFER_CLEAR, BUFFER_CALLS = 14 };
enum { BACKEND_NAME, BACKEND_COMPUTE = 12, BACKEND_CALLS = 16 };
enum { DEV_NAME, DEV_DESCRIPTION, DEV_MEMORY, DEV_TYPE, DEV_PROPS, DEV_START, DEV_BUFFER_TYPE, DEV_HAS_OP = 9, DEV_HAS_TYPE, DEV_CALLS = 15 };
struct ggml_backend_buffer_type { void *call[TYPE_CALLS], *device, *context; };
struct ggml_backend_buffer { void *call[BUFFER_CALLS]; ggml_backend_buffer_type_t type; void *base; size_t size; };
struct ggml_backend { void *guid, *call[BACKEND_CALLS], *device; };
struct ggml_backend_device { void *call[DEV_CALLS], *registry, *context; };
struct ggml_backend_reg { int version; void *call[4], *context; };

typedef struct {
    struct ggml_backend_device device;  // first, so that a device is its Gpu
    struct ggml_backend_buffer_type type;
    char name[32], bus[16];
    size_t total, used;
    int card, integrated;
} Gpu;

static Gpu gpus[8];
static size_t count;
static const char *ledger;  // a folder with one file for each device and process: CARD.PID.NAME holds its bytes
static bool hollow;

static size_t free_bytes(Gpu *gpu) {
    size_t used = 0, bytes;
    DIR *folder = opendir(ledger);
    for (struct dirent *entry; folder && (entry = readdir(folder));) {
        int card, pid;
        char path[4096];
        if (sscanf(entry->d_name, "%d.%d.", &card, &pid) != 2 || card != gpu->card || kill(pid, 0)) continue;
        snprintf(path, sizeof path, "%s/%s", ledger, entry->d_name);
        FILE *file = fopen(path, "r");
        if (file && fscanf(file, "%zu", &bytes) == 1) used += bytes;
        if (file) fclose(file);
    }
    if (folder) closedir(folder);
    return used < gpu->total ? gpu->total - used : 0;
}

static void book(Gpu *gpu, ssize_t bytes) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%d.%d.%s", ledger, gpu->card, getpid(), gpu->name);
    FILE *file = fopen(path, "w");
    fprintf(file, "%zu\n", gpu->used += bytes);
    fclose(file);
}

static void release(ggml_backend_buffer_t buffer) {
    munmap(buffer->base, buffer->size);
    book(buffer->type->device, -(ssize_t)buffer->size);
}

static void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    if (value) memset(buffer->base, value, buffer->size);
    else madvise(buffer->base, buffer->size, MADV_DONTNEED);
}

static void ignore(void) {}

static ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t size) {
    Gpu *gpu = type->device;
    if (size > free_bytes(gpu)) {
        fprintf(stderr, "allocating %.2f MiB on %s failed: out of memory\n", size / 1048576.0, gpu->name);
        return NULL;
    }
    int kind = hollow ? MAP_SHARED : MAP_PRIVATE;  // shared pages do not count against the cap on data
    void *base = mmap(NULL, size, PROT_READ | PROT_WRITE, kind | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) return NULL;
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(base, size);
    buffer->type = type;
    buffer->call[BUFFER_FREE] = release;
    buffer->call[BUFFER_CLEAR] = clear;
    if (hollow) buffer->call[BUFFER_SET] = ignore, buffer->call[BUFFER_COPY] = NULL;
    book(gpu, size);
    return buffer;
}

static const char *name(Gpu *gpu) { return gpu->name; }
static const char *type_name(ggml_backend_buffer_type_t type) { return name(type->device); }
static const char *backend_name(ggml_backend_t backend) { return name(backend->device); }
static const char *description(Gpu *gpu) { return gpu->integrated ? "Pretend integrated GPU" : "Pretend GPU"; }
static size_t alignment(void) { return 128; }
static void memory(Gpu *gpu, size_t *left, size_t *total) { *left = free_bytes(gpu), *total = gpu->total; }
static int kind(Gpu *gpu) { return gpu->integrated ? INTEGRATED : DEDICATED; }
static void *buffer_type(Gpu *gpu) { return &gpu->type; }
static bool has_type(Gpu *gpu, ggml_backend_buffer_type_t type) { return type == &gpu->type; }
static int compute_nothing(void) { return 0; }

static bool has_op(Gpu *gpu, const void *op) {
    return ggml_backend_dev_supports_op(ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0), op);
}

static void props(Gpu *gpu, Props *out) {
    *out = (Props){gpu->name, description(gpu), free_bytes(gpu), gpu->total, kind(gpu), gpu->bus, .maps_files = true};
}

static ggml_backend_t start(Gpu *gpu) {
    ggml_backend_t backend = ggml_backend_cpu_init();
    ggml_backend_cpu_set_n_threads(backend, 1);
    backend->device = gpu;
    backend->call[BACKEND_NAME] = backend_name;
    if (hollow) backend->call[BACKEND_COMPUTE] = compute_nothing;
    return backend;
}

static const char *registry_name(void) { return "Pretend"; }
static size_t device_count(void) { return count; }
static void *device_at(void *registry, size_t index) { return &gpus[index]; }

ggml_backend_reg_t ggml_backend_init(void) {
    static struct ggml_backend_reg registry = {3, {registry_name, device_count, device_at}};
    char *list = strdup(getenv("PRETEND_GPUS") ?: "CUDA0:24000");
    ledger = getenv("PRETEND_GPU_LEDGER") ?: "/tmp";
    hollow = getenv("PRETEND_GPU_HOLLOW");
    for (char *spec; count < 8 && (spec = strsep(&list, ",")); count++) {
        Gpu *gpu = &gpus[count];
        *gpu = (Gpu){
            {{name, description, memory, kind, props, start, buffer_type, [DEV_HAS_OP] = has_op, has_type}, &registry},
            {{type_name, allocate, [TYPE_ALIGNMENT] = alignment}, gpu},
            .card = strstr(spec, ":twin") ? 0 : count,
            .integrated = !!strstr(spec, ":integrated"),
        };
        sscanf(spec, "%31[^:]:%zu", gpu->name, &gpu->total);
        gpu->total <<= 20;
        snprintf(gpu->bus, sizeof gpu->bus, "0000:%02x:00.0", (unsigned char)(gpu->card + 1));
    }
    return &registry;
}

int ggml_backend_score(void) { return !count; }  // 0 tells GGML_BACKEND_PATH that it is loaded already

// llama-server reads GGML_BACKEND_PATH only for some flags, so under LD_PRELOAD the devices register themselves.
__attribute__((constructor)) static void preloaded(void) {
    void (*add)(ggml_backend_reg_t) = dlsym(RTLD_DEFAULT, "ggml_backend_register");
    if (!add || strncmp(program_invocation_short_name, "llama-", 6)) return;
    add(ggml_backend_init());
    if (hollow) {  // in case a model lands on the CPU after all
        setrlimit(RLIMIT_DATA, &(struct rlimit){4ul << 30, 4ul << 30});
        setrlimit(RLIMIT_CPU, &(struct rlimit){120, 120});
    }
}

// Reading a hollow model ahead would fill the page cache with zeros. Both are only hints.
int posix_madvise(void *at, size_t size, int advice) { return 0; }
void *mmap(void *at, size_t size, int access, int flags, int file, off_t offset) {
    return (void *)syscall(SYS_mmap, at, size, access, hollow ? flags & ~MAP_POPULATE : flags, file, offset);
}
