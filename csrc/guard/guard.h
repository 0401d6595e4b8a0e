/* What Python sees of the device guard. guard.c says what a guard is. */
#include <stdbool.h>
#include <stdint.h>

typedef struct { int8_t type, index; } Device;        /* laid out as c10::Device */
typedef struct { Device device; int64_t id; } Stream; /* laid out as c10::Stream */

/* What torch's C++ did with an event, for Python to replay on the modelled clock. */
typedef enum { EVENT_RECORDED, EVENT_AWAITED, EVENT_DESTROYED } EventAction;
typedef struct { EventAction action; intptr_t event; int64_t stream; } EventUse;

void zmoe_guard_setup(int8_t type, int8_t device_count, void *pinned_allocator);
int8_t zmoe_current_index(void);
int64_t zmoe_current_stream(void);
void zmoe_set_stream(int64_t id);
bool zmoe_take_event_use(EventUse *oldest);

/* Methods of c10::impl::DeviceGuardImplInterface. */
int8_t zmoe_type(void *self);
int8_t zmoe_device_count(void *self);
Device zmoe_get_device(void *self);
void zmoe_set_device(void *self, Device device);
Device zmoe_exchange_device(void *self, Device device);
Stream zmoe_get_stream(void *self, Device device);
Stream zmoe_get_default_stream(void *self, Device device);
Stream zmoe_exchange_stream(void *self, Stream stream);
void zmoe_record_event(void *self, void **event, const Stream *stream);
void zmoe_await_event(void *self, void *event, const Stream *stream);
void zmoe_destroy_event(void *self, void *event);

/* Methods of at::AcceleratorHooksInterface. */
int8_t zmoe_get_index(void *self);
int8_t zmoe_exchange_index(void *self, int8_t index);
void *zmoe_pinned_allocator(void *self);
bool zmoe_true(void *self);
void zmoe_nothing(void *self);
