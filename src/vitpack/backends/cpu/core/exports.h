// The functions that Python calls. Each build includes this after its own primitives.
#pragma once
#include "replay.h"
#include "system.h"

template <class Call>
int64_t run_alone(const Call& call, const Workspace& workspace) {
  return with_scratch(scratch_for(call), workspace, [&](const Team& team) { run(call, team); });
}

VITPACK_EXPORT int64_t vitpack_column_bytes(Precision precision, int64_t inputs) {
  return with_format(precision, [&](auto format) { return words_of_column<decltype(format)>(inputs); }) * sizeof(Word);
}

VITPACK_EXPORT int64_t vitpack_pack(const Matrix* source, const Weights* weights, const Workspace* workspace) {
  return with_format(weights->precision, [&](auto format) {
    return pack_weights<decltype(format)>(*source, *weights, *workspace);
  });
}

VITPACK_EXPORT int64_t vitpack_linear(const LinearCall* call, const Workspace* workspace) {
  return run_alone(*call, *workspace);
}

VITPACK_EXPORT int64_t vitpack_norm(const NormCall* call, const Workspace* workspace) {
  return run_alone(*call, *workspace);
}

VITPACK_EXPORT int64_t vitpack_attention(const AttentionCall* call, const Workspace* workspace) {
  return run_alone(*call, *workspace);
}

VITPACK_EXPORT int64_t vitpack_concatenate(const ConcatenateCall* call, const Workspace* workspace) {
  return run_alone(*call, *workspace);
}

VITPACK_EXPORT int64_t vitpack_replay(const Replay* replay, const Workspace* workspace) {
  return replay_all(*replay, *workspace);
}

// Each thread runs a precision's multiply-add instructions, with nothing else to do, on `lines`
// lines of one tile. Returns the number of operations, for the caller to time.
VITPACK_EXPORT int64_t vitpack_run_at_peak(Precision precision, int64_t lines, const Workspace* workspace) {
  return with_format(precision, [&](auto format) {
    using Format = decltype(format);
    with_scratch({}, *workspace, [&](const Team& team) {
      for_each_task(team.size, team, [=](int64_t, Seat&) { Format::run_at_peak(lines); });
    });
    return 2 * Format::kTileRows * Format::kTileColumns * Format::kLineValues * lines * workspace->threads;
  });
}
