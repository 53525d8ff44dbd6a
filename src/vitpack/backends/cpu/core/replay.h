// Makes a recorded series of calls on a batch, with no Python between them.
//
// The batch is cut into chunks of whole items. A thread takes a chunk through all the steps, so its
// rows stay in that core's cache and it waits for no other chunk. Threads without a chunk help.
#pragma once
#include "operations.h"

// The recorded calls, with their matrices pointed at one chunk's rows.
class Chunk {
 public:
  Chunk(const Replay& replay, int64_t index, char* memory)
      : replay(replay), first(replay.cuts[index]), rows(replay.cuts[index + 1] - first), memory(memory) {}

  // Of the buffers that last only as long as the chunk, and lie before buffer `end`.
  int64_t temporary_bytes(int64_t end) const {
    int64_t bytes = 0;
    for (int64_t index = 0; index < end; ++index)
      if (!replay.buffers[index].data) bytes += replay.buffers[index].row_bytes * rows;
    return bytes;
  }

  template <class Use>
  void for_each_call(Use use) const {
    for (const Step* step = replay.steps; step < replay.steps + replay.step_count; ++step)
      if (step->operation == kLinear) {
        LinearCall call = *static_cast<const LinearCall*>(step->call);
        locate(call.input, call.output, call.times);
        use(call);
      } else if (step->operation == kNorm) {
        NormCall call = *static_cast<const NormCall*>(step->call);
        locate(call.input, call.output);
        use(call);
      } else {
        AttentionCall call = *static_cast<const AttentionCall*>(step->call);
        locate(call.queries, call.keys, call.values, call.output, call.cosines, call.sines);
        const Packing packing = own_part(replay.packings[reinterpret_cast<intptr_t>(call.packing)]);
        call.packing = &packing;
        use(call);
      }
  }

 private:
  template <class... Others>
  void locate(Matrix& matrix, Others&... others) const {
    if (matrix.columns) {
      const Buffer& buffer = replay.buffers[matrix.buffer];
      const uintptr_t start = buffer.data ? uintptr_t(buffer.data) + first * buffer.row_bytes
                                          : uintptr_t(memory) + temporary_bytes(matrix.buffer);
      matrix.data = reinterpret_cast<void*>(start + uintptr_t(matrix.data));
      matrix.rows = rows;
      matrix.stride = buffer.row_bytes / (matrix.is_bf16 ? 2 : 4);
    }
    (locate(others), ...);
  }

  Packing own_part(Packing packing) const {
    const auto begins_before = [](const Span& span, int64_t row) { return span.first_query < row; };
    const Span* const end = packing.spans + packing.count;
    packing.spans = std::lower_bound(packing.spans, end, first, begins_before);
    packing.count = std::lower_bound(packing.spans, end, first + rows, begins_before) - packing.spans;
    packing.origin = first;
    return packing;
  }

  const Replay& replay;
  const int64_t first, rows;
  char* const memory;
};

inline int64_t replay_all(const Replay& replay, const Workspace& workspace) {
  // Each chunk in flight has a lane of memory: its temporary rows, then what its steps share.
  int64_t own = 0, lane = 0;
  for (int64_t index = 0; index < replay.chunk_count; ++index) {
    const Chunk chunk(replay, index, nullptr);
    const int64_t temporary = chunk.temporary_bytes(replay.buffer_count);
    chunk.for_each_call([&](const auto& call) {
      const Scratch scratch = scratch_for(call);
      own = std::max(own, scratch.own);
      lane = std::max(lane, temporary + round_up(scratch.shared, 64));
    });
  }
  const int64_t lanes = std::min(workspace.threads, replay.chunk_count), all_rows = replay.cuts[replay.chunk_count];
  return with_scratch({own, lanes * lane}, workspace, [&](const Team& all) {
    for_each_task<true>(replay.chunk_count, all, [&](int64_t index, Seat& seat) {
      char* const memory = all.shared + seat.number * lane;
      const Chunk chunk(replay, index, memory);
      const int64_t size = divide_up(all.size * (replay.cuts[index + 1] - replay.cuts[index]), all_rows);
      const Team team{workspace, all.own_bytes, memory + chunk.temporary_bytes(replay.buffer_count), size, seat.thread};
      chunk.for_each_call([&](const auto& call) { run(call, team); });
    });
  });
}
