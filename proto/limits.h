// The most that a message or a session holds. docs/limits.md lists every limit.
#pragma once

#include <cstddef>
#include <cstdint>

namespace quantd::wire {

inline constexpr int kMaxMessageBytes = 4 << 20;
// Of the memory that a request would take.
inline constexpr int64_t kMaxParsedBytes = int64_t{64} << 20;
inline constexpr size_t kMaxNameBytes = 1024;
// Of each list in one message: tensors, consumers, parts, aliases, rejections, keys.
inline constexpr int kMaxItems = 16'384;
// A list that comes in pages ends each with the item that passes kPageBytes. Since no item
// exceeds kMaxRecordBytes, a page fits in a message.
inline constexpr size_t kPageBytes = 2 << 20;
inline constexpr size_t kMaxRecordBytes = 1 << 20;

// Of each in a session: names with statistics (one for each role), units and reports.
inline constexpr int64_t kMaxLayers = int64_t{1} << 20;
inline constexpr int64_t kMaxWriters = int64_t{1} << 16;
// Of a tenant that has no quota of its own.
inline constexpr int64_t kMaxSessions = 100'000;
inline constexpr int64_t kMaxCalls = 16'384;  // At once, on each replica.

}  // namespace quantd::wire
