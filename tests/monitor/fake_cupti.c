// A stand-in for libcupti that lays out its records with the structs of CUPTI's own header.
// KERNEL, MEMCPY, MEMSET and PEER_COPY name the header's structs.
#include <cupti_activity.h>
#include <cupti_runtime_cbid.h>
#include <cupti_version.h>
#include <pthread.h>
#include <string.h>

uint32_t version = CUPTI_API_VERSION;
int refuse_kind = -1, enabled[256];
const int LAUNCH = CUPTI_RUNTIME_TRACE_CBID_cudaLaunchKernel_v7000;
const int GRAPH_LAUNCH = CUPTI_RUNTIME_TRACE_CBID_cudaGraphLaunch_v10000;
const int COPY = CUPTI_RUNTIME_TRACE_CBID_cudaMemcpyAsync_v3020;
const int SYNC = CUPTI_RUNTIME_TRACE_CBID_cudaStreamSynchronize_v3020;

static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static CUpti_TimestampCallbackFunc clock_ns;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static uint8_t *buffer;
static size_t size, valid, dropped;

static void hand_over(void) {
    if (buffer) complete(NULL, 0, buffer, size, valid);
    buffer = NULL, valid = 0;
}

static void put(const void *record, size_t bytes) {
    if (!enabled[((CUpti_Activity *)record)->kind]) return;
    pthread_mutex_lock(&lock);
    size_t most_records;
    if (buffer && valid + bytes > size) hand_over();
    if (!buffer) request(&buffer, &size, &most_records);
    if (buffer) memcpy(buffer + valid, record, bytes), valid += bytes;
    else dropped++;
    pthread_mutex_unlock(&lock);
}

// Every field that is not set holds noise, so that a wrong offset cannot pass.
#define RECORD(type, activity) \
    type r;                    \
    memset(&r, 0x5A, sizeof r); \
    r.kind = activity, r.start = start, r.end = end, r.correlationId = link

uint64_t now(void) { return clock_ns(); }

void call(int in_driver, int cbid, uint64_t start, uint64_t end, int link) {
    RECORD(CUpti_ActivityAPI, in_driver ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME);
    r.cbid = cbid, r.threadId = (uint32_t)(uintptr_t)pthread_self();
    put(&r, sizeof r);
}

void kernel(const char *name, int device, int stream, uint64_t start, uint64_t end, int link) {
    RECORD(KERNEL, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    r.name = name, r.deviceId = device, r.streamId = stream;
    put(&r, sizeof r);
}

void download(uint64_t bytes, int stream, uint64_t start, uint64_t end, int link) {
    RECORD(MEMCPY, CUPTI_ACTIVITY_KIND_MEMCPY);
    r.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
    r.srcKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE, r.dstKind = CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
    r.bytes = bytes, r.deviceId = 0, r.streamId = stream;
    put(&r, sizeof r);
}

void peer_copy(uint64_t bytes, int stream, uint64_t start, uint64_t end, int link) {
    RECORD(PEER_COPY, CUPTI_ACTIVITY_KIND_MEMCPY2);
    r.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP;
    r.srcKind = r.dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    r.bytes = bytes, r.deviceId = 0, r.streamId = stream;
    put(&r, sizeof r);
}

void fill(uint64_t bytes, int stream, uint64_t start, uint64_t end, int link) {
    RECORD(MEMSET, CUPTI_ACTIVITY_KIND_MEMSET);
    r.bytes = bytes, r.deviceId = 0, r.streamId = stream;
    put(&r, sizeof r);
}

// Launch-bound code: a launch every 10 ns from `start`, each of a kernel that takes 4 ns.
void burst(int count, uint64_t start, int link) {
    for (int i = 0; i < count; i++, start += 10) {
        call(0, LAUNCH, start, start + 3, link + i);
        kernel("burst", 0, 7, start + 5, start + 9, link + i);
    }
}

CUptiResult cuptiGetVersion(uint32_t *out) { return *out = version, CUPTI_SUCCESS; }

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    return *text = "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED", CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t cbid, const char **name) {
    if (domain == CUPTI_CB_DOMAIN_DRIVER_API) *name = "cuLaunchKernel";
    else if (domain != CUPTI_CB_DOMAIN_RUNTIME_API) return CUPTI_ERROR_INVALID_PARAMETER;
    else if (cbid == LAUNCH) *name = "cudaLaunchKernel_v7000";
    else if (cbid == GRAPH_LAUNCH) *name = "cudaGraphLaunch_v10000";
    else if (cbid == COPY) *name = "cudaMemcpyAsync_v3020";
    else if (cbid == SYNC) *name = "cudaStreamSynchronize_v3020";
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc r, CUpti_BuffersCallbackCompleteFunc c) {
    return request = r, complete = c, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc f) { return clock_ns = f, CUPTI_SUCCESS; }

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    if (kind == refuse_kind) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    return enabled[kind] = 1, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return enabled[kind] = 0, CUPTI_SUCCESS; }

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    pthread_mutex_lock(&lock);
    hand_over();
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) {
    pthread_mutex_lock(&lock);
    *count = dropped, dropped = 0;
    pthread_mutex_unlock(&lock);
    return CUPTI_SUCCESS;
}

static size_t size_of(CUpti_Activity *record) {
    switch (record->kind) {
    case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: return sizeof(KERNEL);
    case CUPTI_ACTIVITY_KIND_MEMCPY: return sizeof(MEMCPY);
    case CUPTI_ACTIVITY_KIND_MEMCPY2: return sizeof(PEER_COPY);
    case CUPTI_ACTIVITY_KIND_MEMSET: return sizeof(MEMSET);
    default: return sizeof(CUpti_ActivityAPI);
    }
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *start, size_t bytes, CUpti_Activity **record) {
    uint8_t *next = *record ? (uint8_t *)*record + size_of(*record) : start;
    if (next >= start + bytes) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    return *record = (CUpti_Activity *)next, CUPTI_SUCCESS;
}
