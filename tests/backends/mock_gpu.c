/* Stands in for libcuda, libamdhip64 and libcublasLt: two GPUs that print what they are asked, as
 * lines of JSON. It lets the vendors' real Python bindings run on a machine with no GPU. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned long long u64;
#define SAY(format, ...) (printf("{" format "}\n", __VA_ARGS__), fflush(stdout), 0)
#define GIVE(out, value) (*(out) = (value), 0)

static __thread intptr_t stack[8]; /* A context is its device's ordinal plus one. */
static __thread int depth;

static int load(void **module, const char *image) {
    *module = malloc(1);
    return SAY("\"call\": \"load\", \"elf\": %d, \"device\": %ld", !memcmp(image, "\177ELF", 4), stack[depth] - 1);
}

static int launch(const char *name, unsigned x, unsigned threads, unsigned shared, void *stream, u64 **params, void *extra) {
    int count = atoi(getenv("MOCK_ARGUMENTS"));
    printf("{\"call\": \"launch\", \"name\": \"%s\", \"grid\": %u, \"threads\": %u, \"shared\": %u, ", name, x, threads, shared);
    printf("\"stream\": %llu, \"extra\": %llu, \"device\": %ld, \"arguments\": [", (u64)stream, (u64)extra, stack[depth] - 1);
    for (int i = 0; i < count; i++) printf("%s%llu", i ? ", " : "", *params[i]);
    return printf("]}\n"), fflush(stdout), 0;
}

#define LAUNCH(name) \
    int name(void *f, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz, unsigned shared, void *stream, u64 **params, void *extra) { \
        return y * z * ty * tz != 1 || launch(f, x, tx, shared, stream, params, extra); \
    }

#ifdef NVIDIA
int cuGetProcAddress_v2(const char *name, void **function, int version, u64 flags, int *status) {
    Dl_info self;
    dladdr(cuGetProcAddress_v2, &self);
    *function = dlsym(dlopen(self.dli_fname, RTLD_NOW), name);
    return status ? GIVE(status, !*function) : 0;
}
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int *version) { return GIVE(version, 13000); }
int cuDeviceGetCount(int *count) { return GIVE(count, 2); }
int cuDeviceGet(int *device, int ordinal) { return GIVE(device, ordinal); }
int cuDeviceGetName(char *name, int size, int device) { return strcpy(name, "Mock H100"), 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { return GIVE(value, attribute == 75 ? 9 : 0); }
int cuDevicePrimaryCtxRetain(intptr_t *context, int device) { return *context = device + 1, SAY("\"call\": \"context\", \"device\": %d", device); }
int cuCtxSetCurrent(intptr_t context) { return GIVE(&stack[depth], context); }
int cuCtxPushCurrent(intptr_t context) { return GIVE(&stack[++depth], context); }
int cuCtxPopCurrent(intptr_t *context) { return GIVE(context, stack[depth--]); }
int cuCtxGetDevice(int *device) { return GIVE(device, stack[depth] - 1); }
int cuLibraryLoadData(void **library, const char *image) { return load(library, image); }
int cuLibraryGetKernel(char **kernel, void *library, const char *name) { return GIVE(kernel, strdup(name)); }
int cuKernelSetAttribute(int attribute, int value, void *kernel, int device) { return SAY("\"call\": \"attribute\", \"values\": [%d, %d, %d]", attribute, value, device); }
LAUNCH(cuLaunchKernel)

size_t cublasLtGetVersion(void) { return 130100; }
static int create(u64 **made) { return GIVE(made, calloc(64, 8)); }
static int set(u64 *owner, int attribute, void *value, size_t size) { return memcpy(owner + attribute, value, size), 0; }
int cublasLtCreate(u64 **made) { return create(made); }
int cublasLtMatmulDescCreate(u64 **made) { return create(made); }
int cublasLtMatmulPreferenceCreate(u64 **made) { return create(made); }
int cublasLtMatrixLayoutCreate(u64 **made, int type, u64 rows, u64 cols, u64 ld) { return create(made), memcpy(*made, (u64[]){type, rows, cols, ld}, 32), 0; }
int cublasLtMatmulDescSetAttribute(u64 *owner, int attribute, void *value, size_t size) { return set(owner, attribute, value, size); }
int cublasLtMatmulPreferenceSetAttribute(u64 *owner, int attribute, void *value, size_t size) { return set(owner, attribute, value, size); }
int cublasLtMatmulDescDestroy(void *made) { return free(made), 0; }
int cublasLtMatmulPreferenceDestroy(void *made) { return free(made), 0; }
int cublasLtMatrixLayoutDestroy(void *made) { return free(made), 0; }
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *desc, u64 *a, void *b, void *c, void *d, void *wishes, int most, u64 *best, int *found) {
    best[8] = 1024;                   /* The workspace follows the 64 bytes of the algorithm. */
    return GIVE(found, a[2] != 1008); /* One output width is refused. */
}
int cublasLtMatmul(void *handle, u64 *desc, float *alpha, u64 a, u64 *al, u64 b, u64 *bl, float *beta, u64 c, u64 *cl, u64 d, u64 *dl, void *algo, u64 workspace, size_t size, u64 stream) {
    printf("{\"call\": \"gemm\", \"attributes\": {\"0\": 0");
    for (int i = 1; i < 64; i++) if (desc[i]) printf(", \"%d\": %llu", i, desc[i]);
    u64 *layouts[] = {al, bl, cl, dl}, addresses[] = {a, b, c, d};
    printf("}");
    for (int i = 0; i < 4; i++) printf(", \"%c\": [%llu, %llu, %llu, %llu, %llu]", 'A' + i, addresses[i], layouts[i][0], layouts[i][1], layouts[i][2], layouts[i][3]);
    printf(", \"alpha\": %g, \"beta\": %g, \"workspace\": [%llu, %zu], \"stream\": %llu}\n", desc[2] ? (u64)alpha : *alpha, desc[2] ? (u64)beta : *beta, workspace, size, stream);
    return fflush(stdout);
}
#else
int hipGetDeviceCount(int *count) { return GIVE(count, 2); }
int hipRuntimeGetVersion(int *version) { return GIVE(version, 70051831); }
int hipSetDevice(int device) { return GIVE(&stack[0], device + 1); }
int hipGetDevice(int *device) { return GIVE(device, stack[0] ? stack[0] - 1 : 0); }
int hipGetDevicePropertiesR0600(char *properties, int device) {
    /* In hipDeviceProp_tR0600, gcnArchName is at byte 1160. */
    return strcpy(properties, "Mock MI300X"), strcpy(properties + 1160, "gfx942:sramecc+:xnack-"), 0;
}
int hipModuleLoadData(void **module, const char *image) { return load(module, image); }
int hipModuleGetFunction(char **function, void *module, const char *name) { return GIVE(function, strdup(name)); }
LAUNCH(hipModuleLaunchKernel)
#endif
