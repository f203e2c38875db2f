// A row of `entries`. An entry is stored under "ROLE:LAYER", and found through `entry_names`,
// which holds that name and those of its aliases.
#pragma once

#include <map>
#include <span>
#include <string>
#include <vector>

#include "server/store/tables.h"

namespace quantd::server {

std::string StoredName(v1::EntryKey::Role role, const std::string& layer);
v1::EntryKey KeyOf(const std::string& stored_name);

struct EntryRow {
  // Of the table as `e`.
  static constexpr const char* kColumns =
      "e.name, e.id, e.revision, e.header, e.bytes, e.origin, e.point_pieces, e.point_bytes, "
      "e.checksum";
  // From those. DataLoss if it fails its checksum.
  static absl::StatusOr<EntryRow> From(const Row& row);
  static int64_t IdOf(const Row& row) { return row[1].integer; }

  // With its checksum. The row must exist.
  absl::Status Save(Transaction& sql) const;
  // Its statistics, with the points applied and without the Gram matrix. It must have rows.
  absl::StatusOr<Statistics> Load(Transaction& sql) const;
  // Likewise, from the rows that ReadPieces gave for it.
  absl::StatusOr<Statistics> Load(const std::vector<Row>& pieces) const;
  std::string label() const;

  std::string name;
  int64_t id = 0;
  int64_t revision = 0;  // 0 until it has rows. Each commit then adds one.
  v1::StatisticsHeader header;
  int64_t bytes = 0;   // What it counts for in a quota.
  int64_t origin = 0;  // Its first revision.
  int64_t point_pieces = 0;
  int64_t point_bytes = 0;
};

// Those that exist, in the order of `ids` if that ascends. If `lock`, they are about to change.
absl::StatusOr<std::vector<Row>> ReadEntryRows(Transaction& sql, absl::Span<const Parameter> ids,
                                               bool lock);
// The arrays and the points of those entries, by id.
absl::StatusOr<std::map<int64_t, std::vector<Row>>> ReadPieces(Transaction& sql,
                                                               absl::Span<const Parameter> ids);

// What a row's `checksum` holds.
int64_t EntryChecksum(absl::string_view name, int64_t revision, absl::string_view header,
                      int64_t origin, int64_t point_pieces);

struct Registered {
  absl::Status conflict;
  int64_t id = 0;
};
// Finds or adds the entries, with their aliases.
absl::StatusOr<std::vector<Registered>> RegisterEntries(
    SessionScope& scope, std::span<const Registration* const> wanted);

}  // namespace quantd::server
