/* The device guard of the virtual accelerator.
 *
 * torch asks a device's guard which device and stream are current, and switches them through it. It does so
 * from C++ that must not throw, so a guard written in Python would turn Ctrl-C, or an error in backward, into
 * an abort.
 *
 * No header of torch is included, so one build serves every release. On Linux and macOS, a C++ method is a C
 * function whose first argument is the object. zmoe_lab/device/lab/guard.py puts these functions into a table
 * of methods and hands that to torch.
 */
#include "guard.h"

#include <pthread.h>
#include <stdlib.h>

static int8_t device_type, device_count;
static void *pinned_allocator;

/* As on CUDA, each thread has its own current device and stream. Stream 0 is the default one. */
static _Thread_local int8_t current_index;
static _Thread_local int64_t current_stream;

void zmoe_guard_setup(int8_t type, int8_t count, void *allocator) {
    device_type = type;
    device_count = count;
    pinned_allocator = allocator;
}

int8_t zmoe_type(void *self) { return device_type; }
int8_t zmoe_device_count(void *self) { return device_count; }
void *zmoe_pinned_allocator(void *self) { return pinned_allocator; }
bool zmoe_true(void *self) { return true; }
void zmoe_nothing(void *self) {}

/* Devices. A negative index means the current device. */

int8_t zmoe_current_index(void) { return current_index; }
int8_t zmoe_get_index(void *self) { return current_index; }

int8_t zmoe_exchange_index(void *self, int8_t index) {
    int8_t previous = current_index;
    if (index >= 0) current_index = index;
    return previous;
}

Device zmoe_get_device(void *self) { return (Device){device_type, current_index}; }
void zmoe_set_device(void *self, Device device) { zmoe_exchange_index(self, device.index); }

Device zmoe_exchange_device(void *self, Device device) {
    return (Device){device_type, zmoe_exchange_index(self, device.index)};
}

/* Streams. Autograd notes the stream of each operator, and switches to it for that operator's backward. */

int64_t zmoe_current_stream(void) { return current_stream; }
void zmoe_set_stream(int64_t id) { current_stream = id; }

static Stream stream_on(Device device, int64_t id) {
    return (Stream){{device_type, device.index < 0 ? current_index : device.index}, id};
}

Stream zmoe_get_stream(void *self, Device device) { return stream_on(device, current_stream); }
Stream zmoe_get_default_stream(void *self, Device device) { return stream_on(device, 0); }

Stream zmoe_exchange_stream(void *self, Stream stream) {
    Stream previous = stream_on(stream.device, current_stream);
    current_stream = stream.id;
    return previous;
}

/* Events. Autograd uses them when a gradient passes from one stream to another. Python must not be called
 * from here, so each use joins a queue, which Python empties before it models any further work. */

static pthread_mutex_t queue_lock = PTHREAD_MUTEX_INITIALIZER;
static EventUse *queue;
static size_t queue_capacity, queue_first, queue_end;
static _Atomic intptr_t last_event;

static void enqueue(EventAction action, void *event, int64_t stream) {
    pthread_mutex_lock(&queue_lock);
    if (queue_end == queue_capacity) {
        EventUse *larger = realloc(queue, (2 * queue_capacity + 64) * sizeof *queue);
        if (larger) {
            queue = larger;
            queue_capacity = 2 * queue_capacity + 64;
        }
    }
    if (queue_end < queue_capacity) queue[queue_end++] = (EventUse){action, (intptr_t)event, stream};
    pthread_mutex_unlock(&queue_lock);
}

bool zmoe_take_event_use(EventUse *oldest) {
    pthread_mutex_lock(&queue_lock);
    bool any = queue_first < queue_end;
    if (any) *oldest = queue[queue_first++];
    if (queue_first == queue_end) queue_first = queue_end = 0;
    pthread_mutex_unlock(&queue_lock);
    return any;
}

void zmoe_record_event(void *self, void **event, const Stream *stream) {
    if (!*event) *event = (void *)++last_event; /* torch never looks inside an event, so a number will do */
    enqueue(EVENT_RECORDED, *event, stream->id);
}

void zmoe_await_event(void *self, void *event, const Stream *stream) {
    if (event) enqueue(EVENT_AWAITED, event, stream->id);
}

void zmoe_destroy_event(void *self, void *event) {
    if (event) enqueue(EVENT_DESTROYED, event, 0);
}
