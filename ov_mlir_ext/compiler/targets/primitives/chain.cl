/* How a work-group of a chain finds its task, waits for its inputs, and counts itself. program/chains.py has the table.
 * The target supplies mlir_acquire and mlir_release. */
#define MLIR_COUNTER(number) ((volatile __global uint*)(buffer0 + (1 + (number)) * MLIR_COUNTER_BYTES))
#define MLIR_GIVEN_UP 0x80000000u
#define MLIR_IS_FIRST (get_local_id(0) == 0)
#define MLIR_ROUNDS ((MLIR_PHASES + MLIR_GROUP_SIZE - 1) / MLIR_GROUP_SIZE)

/* Each thread looks at a few phases, and loads their tickets while the atomic is under way. */
#define MLIR_TAKE_TASK \
  __local ulong mlir_row[MLIR_ROW_WORDS]; \
  __local uint mlir_ticket, mlir_phase, mlir_seen; \
  { \
    const __global uint* tickets = (const __global uint*)(buffer0 + MLIR_TICKETS_AT); \
    uint first[MLIR_ROUNDS], end[MLIR_ROUNDS]; \
    for (int n = 0; n < MLIR_ROUNDS; n++) { \
      int phase = min(n * MLIR_GROUP_SIZE + (int)get_local_id(0), MLIR_PHASES - 1); \
      first[n] = tickets[phase], end[n] = tickets[phase + 1]; \
    } \
    if (MLIR_IS_FIRST) mlir_phase = MLIR_PHASES, mlir_ticket = atomic_inc((volatile __global uint*)buffer0); \
    barrier(CLK_LOCAL_MEM_FENCE); \
    for (int n = 0; n < MLIR_ROUNDS; n++) { \
      int phase = n * MLIR_GROUP_SIZE + (int)get_local_id(0); \
      if (phase < MLIR_PHASES && first[n] <= mlir_ticket && mlir_ticket < end[n]) mlir_phase = phase; \
    } \
    barrier(CLK_LOCAL_MEM_FENCE); \
    if (mlir_phase == MLIR_PHASES) return; \
    for (int n = get_local_id(0); n < MLIR_ROW_WORDS; n += MLIR_GROUP_SIZE) { \
      ulong word = ((const __global ulong*)(buffer0 + MLIR_ROWS_AT))[mlir_phase * MLIR_ROW_WORDS + n]; \
      __global char* buffer; \
      MLIR_FIND_BUFFER(buffer, (uint)(word >> MLIR_OFFSET_BITS)) \
      mlir_row[n] = n < MLIR_FIELDS ? word : (ulong)(size_t)(buffer + (word & ((1UL << MLIR_OFFSET_BITS) - 1))); \
    } \
    barrier(CLK_LOCAL_MEM_FENCE); \
  }

#define MLIR_ARGUMENT(type, number) ((type)(size_t)mlir_row[MLIR_FIELDS + number])
#define mlir_task() ((mlir_index)(mlir_ticket - (uint)mlir_row[MLIR_FIELD_FIRST_TICKET]))

/* A device that starves a running work-group would wait for ever. So one that has polled for seconds ends all waits, and
 * tells the host, which repeats the call without chains. Nothing that needed the missing results is written. */
#define mlir_wait(own_tasks) \
  if (MLIR_IS_FIRST) { \
    uint own = own_tasks, seen = 0; \
    uint wanted = mlir_row[own ? MLIR_FIELD_OWN_COUNT_BEFORE : MLIR_FIELD_AWAITED_COUNT] + own; \
    volatile __global uint* counter = MLIR_COUNTER(mlir_row[own ? MLIR_FIELD_OWN_COUNTER : MLIR_FIELD_AWAITED_COUNTER]); \
    for (uint polls = 0; seen < wanted && polls < MLIR_MOST_POLLS; polls++) seen = mlir_acquire(counter); \
    if (seen < wanted) { \
      for (int n = 0; n < MLIR_COUNTERS; n++) atomic_or(MLIR_COUNTER(n), MLIR_GIVEN_UP); \
      buffer1[0] = 1, seen = MLIR_GIVEN_UP; \
    } \
    mlir_seen = seen; \
  } \
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); \
  if (mlir_seen & MLIR_GIVEN_UP) return

#define MLIR_END_TASK \
  barrier(CLK_GLOBAL_MEM_FENCE); \
  if (MLIR_IS_FIRST) mlir_release(MLIR_COUNTER(mlir_row[MLIR_FIELD_OWN_COUNTER]));
