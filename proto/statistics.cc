#include "proto/statistics.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "absl/numeric/int128.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/limits.h"
#include "kernels/base/status.h"
#include "kernels/base/text.h"
#include "proto/wire.h"

namespace quantd::wire {
namespace {

// Calls `visit` with a span over each array, in the order of the protocol.
template <class State, class Visit>
void ForEachArray(State& statistics, const Visit& visit) {
  visit(std::span(statistics.min));
  visit(std::span(statistics.max));
  visit(std::span(statistics.sum));
  visit(std::span(statistics.sum_squares));
  visit(std::span(statistics.block_min));
  visit(std::span(statistics.block_max));
  visit(std::span(statistics.histogram));
  visit(std::span(statistics.gram));
}

}  // namespace

v1::EntryKey MakeKey(const std::string& layer, v1::EntryKey::Role role) {
  v1::EntryKey key;
  key.set_layer(layer);
  key.set_role(role == v1::EntryKey::ROLE_UNSPECIFIED ? v1::EntryKey::ROLE_INPUT : role);
  return key;
}

const char* RoleName(v1::EntryKey::Role role) {
  return role == v1::EntryKey::ROLE_WEIGHT ? "weight"
         : role == v1::EntryKey::ROLE_GRAM ? "gram"
                                           : "input";
}

absl::StatusOr<v1::EntryKey::Role> RoleNamed(absl::string_view name) {
  for (const auto role :
       {v1::EntryKey::ROLE_INPUT, v1::EntryKey::ROLE_WEIGHT, v1::EntryKey::ROLE_GRAM}) {
    if (name == RoleName(role)) return role;
  }
  return Invalid("the role is %s; use \"input\", \"weight\" or \"gram\"", Quote(name));
}

absl::Status CheckRole(const v1::EntryKey& key, const StatisticsSpec& spec) {
  if (spec.gram == (key.role() == v1::EntryKey::ROLE_GRAM)) return absl::OkStatus();
  return Invalid(
      "%s: statistics have a Gram matrix if their role is \"gram\", and only then; correct one",
      KeyLabel(key));
}

std::string KeyLabel(const v1::EntryKey& key) {
  return absl::StrCat(LayerLabel(key.layer()), " (", RoleName(key.role()), ")");
}

absl::StatusOr<v1::EntryKey> CheckedKey(const v1::EntryKey& key) {
  RETURN_IF_ERROR(CheckName("layer", key.layer()));
  if (!v1::EntryKey::Role_IsValid(key.role())) {
    return Invalid("%s: role %d is unknown; use input, weight or gram", LayerLabel(key.layer()),
                   key.role());
  }
  return MakeKey(key.layer(), key.role());
}

v1::StatisticsHeader ToHeader(const StatisticsSpec& spec) {
  v1::StatisticsHeader header;
  header.set_width(spec.width);
  if (spec.channel_axis >= 0) header.set_channel_axis(spec.channel_axis);
  header.set_moments(spec.moments);
  header.set_histogram(spec.histogram);
  header.set_gram(spec.gram);
  header.mutable_tensor_shape()->Add(spec.tensor_shape.begin(), spec.tensor_shape.end());
  header.mutable_block_shape()->Add(spec.block_shape.begin(), spec.block_shape.end());
  return header;
}

v1::StatisticsHeader ToHeader(const Statistics& statistics) {
  v1::StatisticsHeader header = ToHeader(statistics.spec);
  const std::vector<int64_t>& rows = statistics.rows;
  for (int64_t begin = 0, end = 0; begin < std::ssize(rows); begin = end) {
    while (end < std::ssize(rows) && rows[end] == rows[begin]) ++end;
    if (rows[begin] == 0) continue;
    v1::StatisticsHeader::RowCount& count = *header.add_row_counts();
    count.set_begin(begin);
    count.set_end(end);
    count.set_rows(rows[begin]);
  }
  return header;
}

absl::StatusOr<StatisticsSpec> SpecOf(const v1::StatisticsHeader& header) {
  StatisticsSpec spec{.width = header.width(),
                      .channel_axis = header.has_channel_axis() ? header.channel_axis() : -1,
                      .moments = header.moments(),
                      .tensor_shape = ToShape(header.tensor_shape()),
                      .block_shape = ToShape(header.block_shape()),
                      .histogram = header.histogram(),
                      .gram = header.gram()};
  RETURN_IF_ERROR(spec.Validate());
  RETURN_IF_ERROR(CheckCount("row_counts", header.row_counts_size()));
  int64_t covered = 0;
  for (const v1::StatisticsHeader::RowCount& count : header.row_counts()) {
    if (count.begin() < covered || count.end() <= count.begin() || count.end() > spec.width ||
        count.rows() < 1) {
      return Invalid(
          "the count of %d rows for channels %d up to %d is wrong; counts must be positive, in "
          "order, and within the width of %d",
          count.rows(), count.begin(), count.end(), spec.width);
    }
    covered = count.end();
  }
  return spec;
}

int64_t MaxRows(const v1::StatisticsHeader& header) {
  int64_t rows = 0;
  for (const auto& count : header.row_counts()) rows = std::max(rows, count.rows());
  return rows;
}

void AddRowCounts(std::span<const v1::StatisticsHeader* const> more, v1::StatisticsHeader& header) {
  std::map<int64_t, absl::int128> steps;  // By channel: its rows, less the one before's.
  const auto add = [&](const v1::StatisticsHeader& each) {
    for (const auto& count : each.row_counts()) {
      steps[count.begin()] += count.rows();
      steps[count.end()] -= count.rows();
    }
  };
  add(header);
  for (const v1::StatisticsHeader* each : more) add(*each);
  header.clear_row_counts();
  absl::int128 rows = 0;
  for (const auto& [channel, step] : steps) {
    if (step == 0) continue;
    if (rows > 0) header.mutable_row_counts()->rbegin()->set_end(channel);
    rows += step;
    if (rows == 0) continue;
    v1::StatisticsHeader::RowCount& count = *header.add_row_counts();
    count.set_begin(channel);
    count.set_rows(static_cast<int64_t>(std::min<absl::int128>(rows, kMaxRows)));
  }
}

void SetRows(const v1::StatisticsHeader& header, Statistics& statistics) {
  statistics.rows.resize(header.width());
  for (const auto& count : header.row_counts()) {
    std::fill_n(statistics.rows.begin() + count.begin(), count.end() - count.begin(), count.rows());
  }
}

std::string StatisticsData(const Statistics& statistics) {
  std::string data;
  data.reserve(StatisticsDataSize(statistics.spec));
  ForEachArray(statistics,
               [&](auto array) { absl::StrAppend(&data, AsText(std::as_bytes(array))); });
  return data;
}

int64_t StatisticsDataSize(const StatisticsSpec& spec) {
  return spec.bytes() - spec.width * static_cast<int64_t>(sizeof(int64_t));  // Without `rows`.
}

absl::StatusOr<Statistics> ReadStatistics(const v1::StatisticsHeader& header, ChunkReader& data) {
  ASSIGN_OR_RETURN(const StatisticsSpec spec, SpecOf(header));
  Statistics statistics = Statistics::Empty(spec);
  SetRows(header, statistics);
  absl::Status status;
  ForEachArray(statistics, [&](auto array) {
    if (status.ok()) status = data.Fill(std::as_writable_bytes(array));
  });
  RETURN_IF_ERROR(status);
  return statistics;
}

absl::StatusOr<Statistics> ReadStatistics(const v1::StatisticsHeader& header, Bytes data) {
  ASSIGN_OR_RETURN(const StatisticsSpec spec, SpecOf(header));
  if (std::ssize(data) < StatisticsDataSize(spec))
    return absl::DataLossError("statistics are shorter than their header says");
  ChunkReader reader([&]() -> absl::StatusOr<Bytes> { return data; });
  return ReadStatistics(header, reader);
}

v1::Batch::Raw ToRaw(DType dtype, const Shape& shape, const ObserverOptions& options) {
  v1::Batch::Raw raw;
  raw.set_dtype(ToProto(dtype));
  raw.mutable_shape()->Add(shape.begin(), shape.end());
  raw.set_channel_axis(options.channel_axis);
  raw.set_moments(options.moments);
  raw.mutable_block_shape()->Add(options.block_shape.begin(), options.block_shape.end());
  raw.set_column_offset(options.column_offset);
  raw.set_full_width(options.full_width);
  raw.set_histogram(options.histogram);
  return raw;
}

ObserverOptions OptionsOf(const v1::Batch::Raw& raw) {
  return {.channel_axis = raw.has_channel_axis() ? raw.channel_axis() : -1,
          .moments = raw.moments(),
          .block_shape = ToShape(raw.block_shape()),
          .column_offset = raw.column_offset(),
          .full_width = raw.full_width(),
          .histogram = raw.histogram()};
}

v1::Rejection MakeRejection(const v1::EntryKey& key, int64_t number, int64_t batches,
                            const absl::Status& cause) {
  v1::Rejection rejection;
  rejection.set_number(number);
  rejection.set_batches(batches);
  rejection.set_layer(key.layer());
  rejection.set_message(absl::StrCat(KeyLabel(key), ", batch ", number, ": ", cause.message()));
  return rejection;
}

}  // namespace quantd::wire
