// Statistics and batches as the protocol and the store hold them.
#pragma once

#include <span>
#include <string>

#include "proto/transport/chunk_reader.h"
#include "quantd/statistics.h"
#include "quantd/v1/observe.pb.h"
#include "quantd/v1/session.pb.h"

namespace quantd::wire {

// ROLE_UNSPECIFIED means the input.
v1::EntryKey MakeKey(const std::string& layer, v1::EntryKey::Role role);
// Only a weight's block ranges are ever used.
inline v1::EntryKey::Role UsualRole(const Shape& block_shape) {
  return block_shape.empty() ? v1::EntryKey::ROLE_INPUT : v1::EntryKey::ROLE_WEIGHT;
}
const char* RoleName(v1::EntryKey::Role role);
absl::StatusOr<v1::EntryKey::Role> RoleNamed(absl::string_view name);
// InvalidArgument unless statistics of that kind go with the key's role.
absl::Status CheckRole(const v1::EntryKey& key, const StatisticsSpec& spec);
// `layer "a.b" (input)`.
std::string KeyLabel(const v1::EntryKey& key);
// Checks the name and the role, and fills in the default role.
absl::StatusOr<v1::EntryKey> CheckedKey(const v1::EntryKey& key);

v1::StatisticsHeader ToHeader(const StatisticsSpec& spec);
v1::StatisticsHeader ToHeader(const Statistics& statistics);
// InvalidArgument if the spec or the row counts are malformed.
absl::StatusOr<StatisticsSpec> SpecOf(const v1::StatisticsHeader& header);
// The most rows that any channel has seen.
int64_t MaxRows(const v1::StatisticsHeader& header);
// For statistics that have none yet, from a header that SpecOf accepts.
void SetRows(const v1::StatisticsHeader& header, Statistics& statistics);

// Adds the rows of `more`, none of which is wider, to those of `header`.
void AddRowCounts(std::span<const v1::StatisticsHeader* const> more, v1::StatisticsHeader& header);

// The bytes that follow a header, and their size.
std::string StatisticsData(const Statistics& statistics);
int64_t StatisticsDataSize(const StatisticsSpec& spec);

// Reads the bytes that `header` describes. The values are not checked.
absl::StatusOr<Statistics> ReadStatistics(const v1::StatisticsHeader& header, ChunkReader& data);
absl::StatusOr<Statistics> ReadStatistics(const v1::StatisticsHeader& header, Bytes data);

v1::Batch::Raw ToRaw(DType dtype, const Shape& shape, const ObserverOptions& options);
ObserverOptions OptionsOf(const v1::Batch::Raw& raw);

v1::Rejection MakeRejection(const v1::EntryKey& key, int64_t number, int64_t batches,
                            const absl::Status& cause);

}  // namespace quantd::wire
